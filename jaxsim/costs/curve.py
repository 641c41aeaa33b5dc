"""Costs of one size: dense layers by tokens, the output head by sequences."""

from jaxsim.costs.monotone import Basis, Knots, MonotoneCost, Sizes, knots_field, overshoot, ramps

_TILE_ROWS = 16  # GEMM tiles are multiples of this, and one row too many pays for a whole tile.


class Curve(MonotoneCost):
    """Stairs between close knots, straight lines between distant ones, and proportional growth past the last."""

    knots: Knots = knots_field()

    def basis(self, *sizes: Sizes) -> Basis:
        (rows,) = sizes
        return ramps(rows, self.knots, stair_width=_TILE_ROWS) * overshoot(rows, self.knots[-1])
