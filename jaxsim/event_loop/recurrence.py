"""A linear recurrence over events, differentiable in both modes at the speed of a native loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsim.event_loop.launch import launch
from jaxsim.event_loop.linear import linear
from jaxsim.event_loop.machine import Machine, Memory

# (coefficients, state, the owner's note, inputs) -> (state, the owner's note, outputs), linear in all but the first.
Update = Callable[[Array, Any, Array, Array], tuple[Any, Array, Array]]


def recur(
    update: Update,
    state_size: int,
    inputs: Float[Array, "owners kinds columns"],
    coefficients: Float[Array, "owners kinds coefficients"],
    order: Int[Array, " events"],
    count: Int[Array, ""],
) -> Float[Array, "owners kinds columns"]:
    """The outputs of the first `count` events in `order`, each numbered `owner * kinds + kind`.

    Besides the shared state, each owner has one number that its earlier events leave for its later ones.
    All start at zero.
    """
    forward, transposed = (partial(launch, partial(_sweep, update, state_size, reverse)) for reverse in (False, True))
    return linear(forward, transposed, inputs, coefficients, order, count)


def _sweep(
    update: Update,
    state_size: int,
    reverse: bool,
    machine: Machine,
    inputs: Array,
    coefficients: Array,
    order: Array,
    count: Array,
) -> Array:
    owners, kinds, columns = inputs.shape
    inputs, coefficients = inputs.reshape(-1, columns), coefficients.reshape(owners * kinds, -1)
    notes, outputs = Memory(machine, jnp.zeros(owners)), Memory(machine, jnp.zeros_like(inputs))

    def advance(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        index, state = carry
        event = machine.read(order, count - 1 - index if reverse else index)
        owner = jax.lax.div(event, jnp.int64(kinds))
        apply = partial(update, machine.read(coefficients, event).astype(float))
        arguments = state, notes[owner], machine.read(inputs, event)
        state, notes[owner], outputs[event] = (
            jax.linear_transpose(apply, *arguments)(arguments) if reverse else apply(*arguments)
        )
        return index + 1, state

    machine.repeat(lambda carry: carry[0] < count, advance, (jnp.int64(0), (jnp.float64(0),) * state_size))
    return outputs.array.reshape(owners, kinds, columns)
