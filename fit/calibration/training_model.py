"""The residuals of training runs, as a function of the ratios in `TrainingScale`."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxsim.fit.calibration.solver import Estimate, Model, Noise, Rows, Slopes
from jaxsim.fit.calibration.terms import Changes, Term, term
from jaxsim.fit.observation import ITERATION_TIME
from jaxsim.fit.prediction.setups import TrainingSetup
from jaxsim.training import TrainingScale, iteration

# Each ratio is known beforehand to within a factor of about 1.5, and a run is measured and modelled to about 2%.
TERMS = tuple(term(name, spread=0.4) for name in TrainingScale._fields)
_NOISE = 0.02
_NUDGE = 1e-4


class TimeShares:
    """Residuals of times that are sums of parts, each of which one term scales.

    Args:
        free: Of each run's measured time, the share that each term accounts for before the fit.
        fixed: The share that no term changes.
    """

    def __init__(self, free: Float[np.ndarray, "runs terms"], fixed: Float[np.ndarray, " runs"]) -> None:
        self._free, self._fixed = free, fixed

    def residuals(self, changes: Changes) -> Rows:
        return np.log(self._free @ np.exp(changes) + self._fixed)

    def slopes(self, changes: Changes) -> Slopes:
        parts = self._free * np.exp(changes)
        return parts / (parts.sum(axis=1) + self._fixed)[:, None]

    def noise(self, residuals: Rows) -> Noise:
        return Noise(np.full_like(residuals, _NOISE), np.ones_like(residuals))


class TrainingModel(TimeShares):
    """The residuals of training runs, one for each.

    Between its kinks an iteration's time is linear in the ratios, so each run is timed only once for the whole fit. A
    layout that was searched stays as the search chose it before the fit.

    Args:
        setups: The measured runs, each with the job whose scale is to change.
        fields: The ratios to fit. By default, all.
    """

    def __init__(self, setups: Sequence[TrainingSetup], fields: Sequence[str] = TrainingScale._fields) -> None:
        self.setups = setups
        self.terms: Sequence[Term] = [each for each in TERMS if each.name in fields]
        self.rows_by_setup: Sequence[int] = [1] * len(setups)
        measured_s = np.array([[setup.observation.measured.statistics[ITERATION_TIME]] for setup in setups])
        shares = np.array([_seconds_by_ratio(setup) for setup in setups]) / measured_s
        is_free = np.array([each in self.terms for each in TERMS])
        super().__init__(shares[:, is_free], shares[:, ~is_free].sum(axis=1))

    def for_folds(self, estimate: Estimate) -> Model:
        """The model itself, which is quick already."""
        return self

    def calibrated(self, changes: Changes, chosen: Sequence[int]) -> Sequence[TrainingSetup]:
        """The setups at the `chosen` places, with their ratios changed."""
        factors = {each.name: factor for each, factor in zip(self.terms, np.exp(changes), strict=True)}
        return [self.setups[index].with_scale(self.setups[index].job.scale.times(factors)) for index in chosen]


def _seconds_by_ratio(setup: TrainingSetup) -> Float[np.ndarray, " ratios"]:
    """The part of the iteration's time that each ratio accounts for: the time's slope by the ratio's logarithm.

    Since the time is linear, one batch of differences gives it exactly, and several times as fast as `jax.jacfwd`.
    """
    ratios = np.array(setup.job.scale)
    nudged = setup.with_scale(TrainingScale(*ratios[:, None] * (1 + _NUDGE * np.eye(len(ratios), len(ratios) + 1))))
    *nudged_s, time_s = np.asarray(iteration(nudged.job, nudged.layout).time_s)
    return (np.array(nudged_s) - time_s) / _NUDGE
