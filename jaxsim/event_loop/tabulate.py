"""A map over indices as one native loop."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsim.event_loop.launch import launch
from jaxsim.event_loop.machine import Machine, Memory


def tabulate(
    row: Callable[..., Array], shape: tuple[int, ...], count: Int[Array, ""], *arguments: Any
) -> Float[Array, "rows ..."]:
    """`row(read, index, *arguments)` in the first `count` rows of a float32 array of zeros.

    For rows that look many things up. `vmap` would store every intermediate column, at several times the cost.
    """

    def program(machine: Machine, count: Array, *arguments: Any) -> Array:
        table = Memory(machine, jnp.zeros(shape, jnp.float32))

        @machine.count(count)
        def _(index: Array) -> None:
            table[index] = row(machine.read, index, *arguments)

        return table.array

    return launch(program, count, *arguments)
