"""Passes over a long table as native loops: a map, and a linear recurrence that is differentiable in both modes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int

from jaxsim.event_loop.launch import launch
from jaxsim.event_loop.machine import Machine, Memory

# (coefficients, shared state, owner's state, inputs) -> (shared state, owner's state, outputs).
Update = Callable[[Array, Any, Array, Array], tuple[Any, Array, Array]]
Map = Callable[..., Array]


def tabulate(row: Map, shape: tuple[int, ...], count: Int[Array, ""], *arguments: Any) -> Float[Array, "rows ..."]:
    """A float32 array of zeros, with `row(read, index, *arguments)` in each of its first `count` rows.

    It is for rows that look many things up with `read(array, index)`. `vmap` would store every intermediate column, at
    several times the cost.
    """

    def program(machine: Machine, count: Array, *arguments: Any) -> Array:
        table = Memory(machine, jnp.zeros(shape, jnp.float32))

        @machine.count(count)
        def _(index: Array) -> None:
            table[index] = row(machine.read, index, *arguments)

        return table.array

    return launch(program, count, *arguments)


def linear_recurrence(
    update: Update,
    state_size: int,
    inputs: Float[Array, "owners kinds columns"],
    coefficients: Float[Array, "owners kinds coefficients"],
    order: Int[Array, " events"],
    count: Int[Array, ""],
) -> Float[Array, "owners kinds columns"]:
    """Apply `update` to a sequence of events, carrying state from each to the next.

    Args:
        update: One event's effect. It must be linear in all its arguments but the coefficients.
        state_size: How many numbers all events share. Each owner also has one of its own. All start at zero.
        inputs: Each event's, by its owner and its kind. The result is linear in them.
        coefficients: Each event's, likewise.
        order: The events as they happen, each numbered `owner * kinds + kind`.
        count: How many entries of `order` are used.

    Returns:
        Each event's outputs.
    """
    forward, transposed = (partial(launch, partial(_sweep, update, state_size, reverse)) for reverse in (False, True))
    return _linear(forward, transposed, inputs, coefficients, order, count)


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
    owner_states, outputs = Memory(machine, jnp.zeros(owners)), Memory(machine, jnp.zeros_like(inputs))

    def advance(index: Array, state: Any) -> Any:
        event = machine.read(order, count - 1 - index if reverse else index)
        owner = jax.lax.div(event, jnp.int64(kinds))
        apply = partial(update, machine.read(coefficients, event).astype(float))
        arguments = state, owner_states[owner], machine.read(inputs, event)
        state, owner_states[owner], outputs[event] = (
            jax.linear_transpose(apply, *arguments)(arguments) if reverse else apply(*arguments)
        )
        return state

    machine.fold(count, advance, (jnp.float64(0),) * state_size)
    return outputs.array.reshape(owners, kinds, columns)


# JAX cannot transpose a while loop. `jax.custom_derivatives.linear_call` would do, but it has no rule for `vmap`.
_linear_p = Primitive("jaxsim_linear")


def _linear(forward: Map, transposed: Map, x: Array, *constants: Array) -> Array:
    """`forward(x, *constants)`, which is linear in `x` and has the given transpose."""
    return _linear_p.bind(x, *constants, forward=forward, transposed=transposed)


def _apply(*arguments: Array, forward: Map, transposed: Map) -> Array:
    return forward(*arguments)


def _shape(*arguments: Any, forward: Map, transposed: Map) -> Any:
    output = jax.eval_shape(forward, *arguments)
    return jax.core.ShapedArray(output.shape, output.dtype)


def _transpose(cotangent: Any, _: Any, *constants: Array, forward: Map, transposed: Map) -> list[Array | None]:
    return [_linear(transposed, forward, ad.instantiate_zeros(cotangent), *constants), *(None for _ in constants)]


def _batch(arguments: Sequence[Array], axes: Sequence[int | None], forward: Map, transposed: Map) -> tuple[Array, int]:
    x, *constants = arguments
    size = next(argument.shape[axis] for argument, axis in zip(arguments, axes, strict=True) if axis is not None)
    x = jnp.broadcast_to(x, (size, *x.shape)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    in_axes = (0, *axes[1:])
    return _linear(jax.vmap(forward, in_axes), jax.vmap(transposed, in_axes), x, *constants), 0


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_shape)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
