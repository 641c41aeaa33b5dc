"""Arrays that stay in NumPy, which compiles nothing, unless JAX traces them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_float(value: Any) -> Any:
    """A float64 array. Host values stay on the host, where building and checking them costs next to nothing."""
    return value.astype(float) if isinstance(value, jax.Array) else np.asarray(value, float)


def library(*values: Any) -> Any:
    """NumPy, which compiles nothing, unless there is a JAX array among the `values`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Broadcast and stack, in NumPy if none is a JAX array."""
    numbers = library(arrays)
    return numbers.stack(numbers.broadcast_arrays(*arrays), axis=axis)


def is_traced(*values: Any) -> bool:
    """Whether a JAX transformation hides the value of any of them."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def same_rank(*arrays: Any) -> list[Any]:
    """The arrays with leading axes of length 1 added, so that they broadcast without any promotion of rank."""
    rank = max(map(np.ndim, arrays))
    return [library(array).expand_dims(array, tuple(range(rank - np.ndim(array)))) for array in arrays]


def next_power_of_two(size: int) -> int:
    """The least power of two that is at least `size`. Capacities are rounded so, since each new one is compiled."""
    return 1 << max(size - 1, 0).bit_length()
