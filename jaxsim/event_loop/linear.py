"""A linear map whose transpose is given, for loops that JAX cannot transpose or would transpose slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Map = Callable[..., Array]

# `jax.custom_derivatives.linear_call` would do, but it has no rule for `vmap`.
_linear_p = Primitive("jaxsim_linear")


def linear(forward: Map, transposed: Map, x: Array, *constants: Array) -> Array:
    """`forward(x, *constants)`, which must be linear in `x`. For use on the tangents in a `custom_jvp` rule."""
    return _linear_p.bind(x, *constants, forward=forward, transposed=transposed)


def _apply(*arguments: Array, forward: Map, transposed: Map) -> Array:
    return forward(*arguments)


def _shape(*arguments: Any, forward: Map, transposed: Map) -> Any:
    output = jax.eval_shape(forward, *arguments)
    return jax.core.ShapedArray(output.shape, output.dtype)


def _transpose(cotangent: Array, _: Any, *constants: Array, forward: Map, transposed: Map) -> list[Array | None]:
    return [linear(transposed, forward, ad.instantiate_zeros(cotangent), *constants), *(None for _ in constants)]


def _batch(arguments: Sequence[Array], axes: Sequence[int | None], forward: Map, transposed: Map) -> tuple[Array, int]:
    x, *constants = arguments
    size = next(argument.shape[axis] for argument, axis in zip(arguments, axes, strict=True) if axis is not None)
    x = jnp.broadcast_to(x, (size, *x.shape)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    in_axes = (0, *axes[1:])
    return linear(jax.vmap(forward, in_axes), jax.vmap(transposed, in_axes), x, *constants), 0


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_shape)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
