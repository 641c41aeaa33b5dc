"""The work of a linear layer."""

import itertools

import numpy as np

from jaxsim.costs.monotone import Basis, Sizes
from jaxsim.costs.pack.work import Work, stretches, terms
from jaxsim.specs.operators import GemmShape
from jaxsim.specs.precision import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT

_ROW_KNOTS = (0, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_KERNEL_CHANGES = (1, 8, 16, 32, 64, 128, 256)  # Past these many rows, libraries change to a larger tile.
_LARGEST_TILE_ROWS = 256

# Rough sizes of the terms, which the fit multiplies.
_LAUNCH_S = 3e-6
_KERNEL_CHANGE_S = 1e-7
_TILE_S = 1e-6
_TILE_S_PER_INPUT = 1e-10  # One tile walks all of k.
_REREAD_SHARE, _REREAD_SHARE_PER_CHANGE = 0.1, 0.02  # Of the weights.
_LOST_FLOPS, _LOST_FLOPS_PER_STRETCH = 0.6, 0.05  # For each weight and row, beside the 2 that it needs.


def gemm_features(shape: GemmShape) -> Basis:
    return np.log2(terms(shape.n, shape.k, np.multiply(shape.n, shape.k, dtype=float)))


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
        launch_s=terms(_LAUNCH_S, *(_KERNEL_CHANGE_S * change for change in changes)),
        serial_s=terms(_TILE_S, *(_TILE_S_PER_INPUT * shape.k * change for change in [tokens > 0, *changes])),
        bytes=terms(
            weight_bytes,
            _REREAD_SHARE * weight_bytes,
            *(_REREAD_SHARE_PER_CHANGE * weight_bytes * change for change in changes),
            *activation_bytes,
        ),
        # The second term carries the efficiency, so that it holds between the measured sizes and past them.
        flops=terms(
            2 * weights * tokens,
            _LOST_FLOPS * weights * tokens,
            *(_LOST_FLOPS_PER_STRETCH * weights * part for part in rows),
        ),
    )
