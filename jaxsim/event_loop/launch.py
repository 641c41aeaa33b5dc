"""Running a `Machine` program on the host's cores or, if asked, on an accelerator."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar

import jax
from jax import lax

from jaxsim.errors import InputError
from jaxsim.event_loop.machine import Machine

Output = TypeVar("Output")

_is_asked = jax.make_user_context(False)  # Part of `jit`'s key, so that each choice has its own trace.


@contextlib.contextmanager
def on_accelerator() -> Iterator[None]:
    """A context manager inside which simulations and sweeps run on JAX's GPUs, and not on the host's cores.

    The designs of a batch then run side by side. That pays only for thousands of designs at once, since each event of
    a run takes thousands of kernel launches.

    Raises:
        InputError: If JAX sees no accelerator.
    """
    if jax.default_backend() == "cpu":
        raise InputError(
            'JAX sees no accelerator. Install its plugin, as with pip install "jax[cuda12]", or use the CPU.'
        )
    with _is_asked(True):
        yield


def batches_in_lockstep() -> bool:
    """Whether a batch of programs runs side by side, as on an accelerator. A CPU is faster taking them in turn."""
    platforms = jax.config.values["jax_platforms"]
    has_no_cpu = bool(platforms) and "cpu" not in platforms.split(",")
    return jax.default_backend() != "cpu" and (_is_asked.value or has_no_cpu)


def chosen_devices() -> list[Any]:
    """This process's accelerators if they were asked for, and otherwise its CPU."""
    return jax.local_devices(backend=None if batches_in_lockstep() else "cpu")


def on_chosen_device(function: Callable[..., Output]) -> Callable[..., Output]:
    """Wrap `function` so that it runs on the device that is chosen now, even if another thread calls it."""
    if jax.default_backend() == "cpu":
        return function
    is_asked, device = _is_asked.value, chosen_devices()[0]

    @wraps(function)
    def placed(*arguments: Any, **keywords: Any) -> Output:
        with _is_asked(is_asked), jax.default_device(device):
            return function(*arguments, **keywords)

    return placed


def launch(program: Callable[..., Output], *arguments: Any) -> Output:
    """Run `program(machine, *arguments)`. Under `vmap` its time is linear in the batch. It has no derivative."""
    if batches_in_lockstep():
        return program(Machine(lockstep=True), *arguments)

    def run(*arguments: Any) -> Output:
        return program(Machine(lockstep=False), *arguments)

    on_host = run if jax.default_backend() == "cpu" else partial(_on_host, run)
    return jax.custom_batching.sequential_vmap(on_host)(*arguments)


def _on_host(run: Callable[..., Output], *arguments: Any) -> Output:
    """Call `run` on the CPU: in line if the caller is compiled for one, and otherwise through one callback."""
    traced, shapes = jax.make_jaxpr(run, return_shape=True)(*arguments)

    @jax.jit
    def in_line(constants: list[Any], leaves: list[Any]) -> Output:
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves))

    # A callback is given its arguments on the CPU, so that is where `in_line` is then compiled.
    called_back = partial(jax.pure_callback, in_line, shapes)
    return lax.platform_dependent(traced.consts, jax.tree.leaves(arguments), cpu=in_line, default=called_back)
