"""What was measured of one run, as rows that a simulation can be compared with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import uniform_filter1d

from jaxsim.fit.calibration.solver import Noise, Rows

_LEAST_NOISE = {"ttft": 0.02, "tpot": 0.003}
_SD_PER_MAD = 1.4826
_NEIGHBOURS = 25
_FEWEST_FOR_SCATTER, _NOISE_OF_FEW = 8, {"ttft": 0.2, "tpot": 0.03}


class Outputs(NamedTuple):
    """A simulation's results, or with a leading axis their slopes."""

    summary: dict[str, Float[np.ndarray, "*fields"]]
    ttft_s: Float[np.ndarray, "*fields n"]
    tpot_s: Float[np.ndarray, "*fields n"]


class Statistics:
    """Values under the keys of `vllm bench serve`, each with the relative noise to expect."""

    def __init__(self, measured: Mapping[str, float], noise: Mapping[str, float]) -> None:
        self.names, self.measured = list(measured), np.array(list(measured.values()))
        self.is_bound = np.zeros(len(measured), bool)
        self._scale = np.array([noise[name] for name in measured])

    def rows_of(self, outputs: Outputs) -> Float[np.ndarray, "*fields rows"]:
        return np.stack([outputs.summary[name] for name in self.names], axis=-1)

    def noise(self, residuals: Rows) -> Noise:
        return Noise(self._scale, np.ones_like(self._scale), self.is_bound)


class Latencies:
    """Each request's TTFT and TPOT, NaN where unknown. Where `is_bound`, the true value is at least the one given."""

    def __init__(self, latencies_s: Float[np.ndarray, "2 n"], is_bound: Bool[np.ndarray, "2 n"]) -> None:
        self._known = latencies_s > 0
        self.measured, self.is_bound = latencies_s[self._known], is_bound[self._known]
        self._is_tpot = np.nonzero(self._known)[0] == 1

    def rows_of(self, outputs: Outputs) -> Float[np.ndarray, "*fields rows"]:
        return np.stack([outputs.ttft_s, outputs.tpot_s], axis=-2)[..., self._known]

    def smoothed(self, rows: Float[np.ndarray, "fields rows"]) -> Float[np.ndarray, "fields rows"]:
        """Averaged over neighbouring requests."""
        parts = rows[:, ~self._is_tpot], rows[:, self._is_tpot]
        return np.concatenate([uniform_filter1d(part, _NEIGHBOURS) for part in parts], axis=1)

    def noise(self, residuals: Rows) -> Noise:
        """From the residuals' own scatter, and from how far neighbouring requests repeat one another."""
        scale, weight = np.empty((2, len(residuals)))
        for name, rows in (("ttft", ~self._is_tpot), ("tpot", self._is_tpot)):
            exact = residuals[rows & ~self.is_bound]
            if len(exact) < _FEWEST_FOR_SCATTER:
                scale[rows], weight[rows] = _NOISE_OF_FEW[name], 1.0
                continue
            centred = exact - np.median(exact)
            scatter = max(_SD_PER_MAD * np.median(np.abs(centred)), _LEAST_NOISE[name])
            scale[rows], weight[rows] = scatter, 1 / _repeats(np.clip(centred / scatter, -2, 2))
        return Noise(scale, weight, self.is_bound)


def _repeats(series: Rows) -> float:
    """How many neighbours are worth one independent sample: the autocorrelation, summed until it first turns."""
    power = np.abs(np.fft.rfft(series, 2 * len(series))) ** 2
    covariance = np.fft.irfft(power)[: len(series)]
    if not covariance[0] > 0:
        return 1.0
    return 1 + 2 * covariance[1 : np.argmax(np.append(covariance, 0) <= 0)].sum() / covariance[0]
