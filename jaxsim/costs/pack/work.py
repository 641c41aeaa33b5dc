"""What an operator has to do, and how long that takes once each part has its weight.

The arithmetic is written with operators alone. So NumPy weights give NumPy times with nothing to compile, and
traced weights or rates give traced times.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxsim.costs.monotone import Basis, Sizes, join

Times = Float[Any, "*rows"]  # A NumPy array, or a JAX array if anything that went into it was one.


class Work(NamedTuple):
    """Non-negative terms, none of which falls as a size grows.

    The first term of `bytes` and of `flops` is what no kernel can avoid, and always counts once. The others are
    guesses at the right order of magnitude, for the fit to weigh.
    """

    fixed_s: Basis  # Launches and serial stretches, which more bandwidth or arithmetic does not shorten.
    bytes: Basis
    flops: Basis

    @property
    def corrections(self) -> int:
        """How many numbers `time_s` takes: one a term, and the sharpness of the roofline's ridge."""
        return sum(basis.shape[-1] for basis in self) + 1

    def roofline_s(self, hbm_bytes_per_s: ArrayLike, flops_per_s: ArrayLike) -> Times:
        return np.maximum(self.bytes[..., 0] / hbm_bytes_per_s, self.flops[..., 0] / flops_per_s)

    def time_s(self, corrections: Float[Any, "*#rows corrections"], hbm_bytes_per_s: Any, flops_per_s: Any) -> Times:
        """Never less than `roofline_s`, and never falling as a size grows, whatever the log `corrections`."""
        sums, start = [], 0
        for basis in self:
            factors = np.e ** corrections[..., start : start + basis.shape[-1]]
            # The first factor is common to the others, so a term that no row reached follows its neighbours.
            sums.append((basis[..., 0], factors[..., 0], (factors[..., 1:] * basis[..., 1:]).sum(axis=-1)))
            start += basis.shape[-1]
        (launch_s, scale, serial_s), *rest = sums
        moved, multiplied = (least + common * extra for least, common, extra in rest)
        sharpness = 1 + 4 / (1 + np.e ** -corrections[..., -1])
        return scale * (launch_s + serial_s) + _overlap(moved / hbm_bytes_per_s, multiplied / flops_per_s, sharpness)


def _overlap(memory_s: Times, compute_s: Times, sharpness: Any) -> Times:
    """A norm between the sum, at a sharpness of 1, and the larger of the two."""
    memory_s, compute_s = memory_s + 1e-20, compute_s + 1e-20  # No work must not give 0/0.
    both_s = memory_s + compute_s
    return both_s * ((memory_s / both_s) ** sharpness + (compute_s / both_s) ** sharpness) ** (1 / sharpness)


def terms(*columns: ArrayLike) -> Basis:
    """One term from each argument."""
    return join(*(np.asarray(column, float)[..., None] for column in columns))


def stretches(size: Sizes, starts: tuple[float, ...]) -> list[Sizes]:
    """`size` cut into the part of it between each start and the next. The last stretch has no end."""
    return [np.clip(size, low, high) - low for low, high in zip(starts, (*starts[1:], np.inf), strict=True)]
