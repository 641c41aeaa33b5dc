"""A linear layer."""

import itertools
from dataclasses import dataclass

import numpy as np

from jaxsim.costs.monotone import Basis, Sizes
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Work, stretches, terms
from jaxsim.specs.precision import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, Precision

_ROW_KNOTS = (0, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_KERNEL_CHANGES = (1, 8, 16, 32, 64, 128, 256)  # Past these many rows, libraries change to a larger tile.
_LARGEST_TILE_ROWS = 256


@dataclass(frozen=True)
class GemmShape(Shape):
    """`k` inputs to `n` outputs on one GPU, with weights in `precision`."""

    n: int
    k: int
    precision: Precision = "bf16"

    @property
    def kernel_precision(self) -> Precision:
        return self.precision

    def features(self) -> Basis:
        return np.log2(terms(self.n, self.k, np.multiply(self.n, self.k, dtype=float)))


def gemm_work(shape: GemmShape, tokens: Sizes) -> Work:
    weights = np.multiply(shape.n, shape.k, dtype=float)
    weight_bytes = weights * BYTES_PER_WEIGHT[shape.precision]
    # One row too many pays for a whole tile.
    stairs = [(tokens > low) * min(high - low, _LARGEST_TILE_ROWS) for low, high in itertools.pairwise(_ROW_KNOTS)]
    tiled = np.ceil(tokens / _LARGEST_TILE_ROWS) * _LARGEST_TILE_ROWS
    rows = [*stairs, *stretches(tokens, _ROW_KNOTS), *stretches(tiled, _ROW_KNOTS[-4:])]
    changes = [tokens > knot for knot in _KERNEL_CHANGES]
    activation_bytes = [part * (shape.n + shape.k) * BYTES_PER_ELEMENT for part in stretches(tokens, _ROW_KNOTS[::3])]
    return Work(
        launch_s=terms(3e-6, *(1e-7 * change for change in changes)),
        # One tile walks all of k.
        serial_s=terms(1e-6, *(1e-10 * shape.k * change for change in [tokens > 0, *changes])),
        bytes=terms(weight_bytes, 0.1 * weight_bytes, *(0.02 * weight_bytes * c for c in changes), *activation_bytes),
        # The second term carries the efficiency, so that it holds between the measured sizes and past them.
        flops=terms(2 * weights * tokens, 0.6 * weights * tokens, *(0.05 * weights * part for part in rows)),
    )
