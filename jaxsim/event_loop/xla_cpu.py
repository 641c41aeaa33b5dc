"""Annotations that make XLA's CPU compiler turn an event loop into fast code. Other compilers ignore them.

They are XLA internals, which is why the project bounds JAX's version. A test looks for copies in the compiled loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, ArrayLike

State = TypeVar("State")


def in_order(token: Array, operation: Callable[..., Any], *arguments: ArrayLike) -> tuple[Array, Any]:
    """Run `operation(*arguments)` in a call that nothing is fused or moved across. Returns a new token and the result.

    Chaining accesses through the token matters too: newer versions give up on compiling a loop as one function if
    two of its operations on large arrays could run at once.
    """
    return _not_inlined(_call_with_token(token, operation, *arguments))


def as_one_function(loop: Callable[[State], State], state: State) -> State:
    """`loop(state)` compiled as one native function. XLA would dispatch each operation apart, 25 times slower."""
    traced, shapes = jax.make_jaxpr(loop, return_shape=True)(state)

    @jax.jit
    def function(constants: list[Array], leaves: list[Array]) -> list[Array]:
        # XLA aborts if such a function never uses one of its parameters, so all go through a call here.
        constants, leaves = opaque((constants, leaves))
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)

    # Hiding the arguments stops XLA from folding a constant in, which would leave its parameter unused. Adding a hidden
    # zero also gives each part of the state a buffer of its own: XLA gives up on a function with a large copy inside.
    leaves = jax.tree.leaves(state)
    constants, zeros = opaque((traced.consts, jnp.zeros(len(leaves), jnp.int8)))
    leaves = [leaf + zero.astype(leaf.dtype) for leaf, zero in zip(leaves, jnp.unstack(zeros), strict=True)]
    outputs = set_xla_metadata(function(constants, leaves), xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def opaque(values: State) -> State:
    """The same values, hidden from the compiler's constant folding."""
    return _not_inlined(jax.jit(lax.optimization_barrier)(values))


@partial(jax.jit, static_argnums=1)
def _call_with_token(token: Array, operation: Callable[..., Any], *arguments: Array) -> tuple[Array, Any]:
    return lax.optimization_barrier((token * 2, operation(*arguments)))


def _not_inlined(outputs: State) -> State:
    """Marks the `jit` call that returned `outputs`."""
    return set_xla_metadata(outputs, inlineable="false")
