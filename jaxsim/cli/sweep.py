"""`jaxsim sweep`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options, process, status
from jaxsim.cli.results import deliver
from jaxsim.errors import InputError
from jaxsim.files import check_outputs

_MOST_JSON_ROWS = 100_000


def _hosts(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Several hosts: run the command on each")


def sweep(
    study: Annotated[Path, typer.Argument(help="A TOML file of settings, choices and ranges.")],
    output: Annotated[
        Path | None, options.output("A .parquet or .csv file. With one, a stopped sweep resumes.", "--output", "-o")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Draw this many random designs, and not the whole grid.")] = None,
    sample_seed: Annotated[int, typer.Option(help="The seed of the samples.")] = 0,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an unfinished sweep of this output.")] = False,
    accelerator: Annotated[bool, typer.Option("--accelerator", help="Run on JAX's GPUs, not on the cores.")] = False,
    coordinator_address: Annotated[str | None, _hosts("HOST:PORT, where process 0 listens.")] = None,
    num_processes: Annotated[int | None, _hosts("The number of processes.")] = None,
    process_id: Annotated[int | None, _hosts("This process's number, from 0. Process 0 writes and prints.")] = None,
    top: Annotated[int, options.output("How many designs to list.")] = 20,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Simulate every design of a study's grid, or random samples of it, for serving or for training."""
    from jaxsim.search.designs import Designs
    from jaxsim.search.hosts import join_hosts, on_every_host

    if top < 0:
        raise InputError(f"--top is {top}; give 0 or more.")
    if accelerator:
        process.allow_accelerators()
    if (coordinator_address, num_processes, process_id) != (None, None, None):
        status.update("Waiting for the other processes")
        join_hosts(coordinator_address, num_processes, process_id)

    def checked_study() -> "jaxsim.Study":
        described = jaxsim.read_study(study)
        if not process_id:
            check_outputs([output, report], inputs=[study, *described.files().values()])
        if as_json and output is None and Designs(described.variables, samples).count > _MOST_JSON_ROWS:
            raise InputError(f"--json prints up to {_MOST_JSON_ROWS:,} rows. For more, give a file with --output.")
        return described

    described = on_every_host(checked_study)
    with jaxsim.on_accelerator() if accelerator else contextlib.nullcontext():
        table = jaxsim.sweep(
            described, output, samples=samples, sample_seed=sample_seed, restart=restart, progress=status.update
        )
    if not process_id:
        with_rows = as_json and not output
        deliver(jaxsim.report.sweep_report(described, table, top, output, with_rows=with_rows), as_json, report)
