"""Running a `Machine` program on the device at hand."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from jaxsim.kernel.machine import Machine

Output = TypeVar("Output")


def batches_in_lockstep() -> bool:
    """An accelerator runs a batch of programs side by side. A CPU core is faster taking one after another."""
    return jax.default_backend() != "cpu"


def launch(program: Callable[..., Output], *arguments: Any) -> Output:
    """`program(machine, *arguments)`, in time linear in the batch under `vmap`. It has no derivative."""

    def run(lockstep: bool, *arguments: Any) -> Output:
        return program(Machine(lockstep), *arguments)

    if batches_in_lockstep():
        return run(True, *arguments)
    return jax.custom_batching.sequential_vmap(partial(run, False))(*arguments)
