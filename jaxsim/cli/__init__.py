"""The `jaxsim` command: thin wrappers over the Python API."""

import gc
import os
import sys
from pathlib import Path

import jax
import typer

from jaxsim.cli.fit import fit
from jaxsim.cli.network import network
from jaxsim.cli.simulate import simulate
from jaxsim.cli.step import step
from jaxsim.cli.train import train
from jaxsim.errors import InputError

app = typer.Typer(
    help="A differentiable simulator of LLM clusters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(simulate)
app.command()(step)
app.command()(fit)
app.command()(train)
app.command()(network)


def main() -> None:
    _cache_compilations()
    # A command is short, and spends most of its time tracing: spare it the collector and the recording of stacks.
    gc.freeze()
    gc.set_threshold(100_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        app()
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)


def _cache_compilations() -> None:
    """Compiling takes longer than simulating, so keep the results, unless the user has set JAX's cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsim"
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
