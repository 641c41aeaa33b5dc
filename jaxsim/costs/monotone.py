"""The building blocks. A cost is a sum of non-negative, rising functions of the sizes, each with a weight.

Sizes are NumPy arrays on the host, so the functions are constants to JAX and only the weights are traced.
"""

import itertools
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Real

from jaxsim.module import Module

Sizes = Real[Any, "..."]  # In NumPy. Sizes that are given together broadcast against each other.
Basis = Float[np.ndarray, "... _functions"]
Seconds = Float[Any, "..."]  # In NumPy, unless something that went into it is traced.
Knots = tuple[int, ...]

_TILE_ROWS = 16  # GEMM tiles are multiples of this, and one row too many pays for a whole tile.


class MonotoneCost(Module):
    """`basis(*sizes) @ |weights|`. The absolute value, unlike a softplus, can reach 0 and never stalls there."""

    weights: Float[Any, " functions"]

    def basis(self, *sizes: Sizes) -> Basis:
        raise NotImplementedError

    def __call__(self, *sizes: Sizes) -> Seconds:
        return self.basis(*sizes) @ abs(self.weights)


def knots_field() -> Knots:
    """A static field for knots, which fix the number of weights."""
    return eqx.field(static=True, converter=_checked_knots)


def _checked_knots(values: Knots) -> Knots:
    knots = tuple(int(value) for value in values)
    if not knots or knots[0] < 0 or any(low >= high for low, high in itertools.pairwise(knots)):
        raise ValueError("knots must start at 0 or above, and rise")
    return knots


def ramps(x: Sizes, knots: Knots, *, open_ended: bool = False, stair_width: int = 0) -> Basis:
    """The constant 1, then for each gap between knots a ramp from 0 to 1.

    With `open_ended`, the last ramp goes on rising. A gap of at most `stair_width` is climbed in its first unit.
    """
    gaps = np.diff(knots)
    tops = np.ones(len(gaps))
    if open_ended:
        tops[-1:] = np.inf
    heights = (np.asarray(x)[..., None] - np.array(knots[:-1])) / np.where(gaps <= stair_width, 1, gaps)
    return join(np.ones((*np.shape(x), 1)), heights.clip(0, tops))


def overshoot(x: Sizes, limit: int) -> Float[np.ndarray, "*rows 1"]:
    """How many times `x` exceeds `limit`, and 1 below it. Work too large to have been measured can be done in parts."""
    return np.maximum(np.asarray(x)[..., None] / limit, 1)


def products(left: Basis, right: Basis) -> Basis:
    """Every function of `left` times every function of `right`."""
    pairs = left[..., :, None] * right[..., None, :]
    return pairs.reshape(*pairs.shape[:-2], left.shape[-1] * right.shape[-1])


def join(*bases: Real[np.ndarray, "... _functions"]) -> Basis:
    rows = np.broadcast_shapes(*(basis.shape[:-1] for basis in bases))
    return np.concatenate([np.broadcast_to(basis, (*rows, basis.shape[-1])) for basis in bases], axis=-1)


class Curve(MonotoneCost):
    """A cost of one size, such as tokens.

    It has stairs between close knots, straight lines between distant ones, and grows in proportion past the last.
    """

    knots: Knots = knots_field()

    def basis(self, *sizes: Sizes) -> Basis:
        (rows,) = sizes
        return ramps(rows, self.knots, stair_width=_TILE_ROWS) * overshoot(rows, self.knots[-1])
