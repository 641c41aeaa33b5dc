"""Tables over whole numbers, with cells that widen as floating-point numbers do, and a lookup in constant time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.arrays import stack


@dataclass(frozen=True)
class Grid:
    """A cell for 0, then `2**bits` cells to each doubling up to `top`, then one cell without end.

    A cell ends on a round number, as a GEMM's tile does, and holds the line through a function's values at its
    first and last member. So stairs stay sharp, and a rising function gives a rising table.
    """

    bits: int
    top: int  # A power of 2.
    finest_bits: int = 0  # No cell is narrower than 2**finest_bits.

    @cached_property
    def ends(self) -> Int[np.ndarray, "2 cells"]:
        """Each cell's first and last member. The endless cell takes its slope from one doubling."""
        lasts = [0]
        while lasts[-1] < self.top:
            lasts.append(lasts[-1] + 2 ** max(lasts[-1].bit_length() - 1 - self.bits, self.finest_bits))
        return np.array([[0, *(last + 1 for last in lasts)], [*lasts, 2 * self.top]])

    @property
    def cells(self) -> int:
        return self.ends.shape[1]

    def lines(self, at_ends: Float[Any, "2 cells *columns"]) -> Float[Any, "2 cells *columns"]:
        """Intercepts and slopes, from a function's values at `ends`."""
        first, last = self.ends.reshape(2, -1, *(1,) * (at_ends.ndim - 2))
        slope = (at_ends[1] - at_ends[0]) / np.maximum(last - first, 1)
        return stack([at_ends[0] - slope * first, slope])

    def table(self, at_ends: Float[Any, "2 cells *columns"]) -> Float[Any, "cells entries"]:
        """One row to a cell: the columns' intercepts, then their slopes."""
        return self.lines(at_ends).swapaxes(0, 1).reshape(self.cells, -1)

    def cell(self, x: Int[ArrayLike, ""]) -> Int[Array, ""]:
        below = jnp.minimum(jnp.asarray(x, jnp.int64) - 1, self.top)
        width_bits = 63 - self.bits - lax.clz(jnp.maximum(below, 2 ** (self.bits + self.finest_bits)))
        return ((width_bits - self.finest_bits) << self.bits) + (below >> width_bits) + 1

    def look_up(self, table: Float[Array, "cells entries"], x: Int[ArrayLike, ""]) -> list[Float[Array, ""]]:
        """Each column's value at `x`."""
        entries = row(table, self.cell(x))
        columns = len(entries) // 2
        return [entries[column] + entries[columns + column] * x for column in range(columns)]


def row(table: Float[Array, "cells entries"], cell: Int[Array, ""]) -> list[Float[Array, ""]]:
    entries = lax.dynamic_index_in_dim(table, cell, keepdims=False, allow_negative_indices=False)
    return list(jnp.unstack(entries))
