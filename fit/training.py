"""Fitting `TrainingScale` to measured runs. `python -m jaxsim.fit.training RUNS.csv` writes the built-in one."""

import itertools
import json
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsim.files import write_whole
from jaxsim.fit.calibration.solver import Noise, Rows, Slopes, fit_terms
from jaxsim.fit.calibration.terms import Changes, term
from jaxsim.fit.training_table import Run, read_runs
from jaxsim.training import TrainingScale
from jaxsim.training.scale import TRAINING_SCALE_FILE

# Each ratio is known beforehand to within a factor of about 1.5, and a run is measured and modelled to about 2%.
TERMS = tuple(term(name, spread=0.4) for name in TrainingScale._fields)
_NOISE = 0.02


class TrainingModel(NamedTuple):
    shares: Float[np.ndarray, "runs ratios"]  # Of each run's measured time.
    fixed: Rows | float = 0.0  # The share of the ratios that are not fitted.

    def residuals(self, changes: Changes) -> Rows:
        return np.log(self.shares @ np.exp(changes) + self.fixed)

    def slopes(self, changes: Changes) -> Slopes:
        parts = self.shares * np.exp(changes)
        return parts / (parts.sum(axis=1) + self.fixed)[:, None]

    def noise(self, residuals: Rows) -> Noise:
        return Noise(np.full_like(residuals, _NOISE), np.ones_like(residuals))


def fit_scale(shares: Float[np.ndarray, "runs ratios"]) -> TrainingScale:
    return TrainingScale(*np.exp(fit_terms(TERMS, TrainingModel(shares)).changes).tolist())


def held_out_s(runs: list[Run], may_fit: Sequence[bool]) -> Float[np.ndarray, " runs"]:
    """Each run's time, under a scale fitted to those that `may_fit` marks among the runs of other models."""
    fitted = list(itertools.compress(runs, may_fit))
    shares, models = np.array([run.shares() for run in fitted]), np.array([run.job.model.name for run in fitted])
    scales = {run.job.model.name: fit_scale(shares[models != run.job.model.name]) for run in runs}
    return np.array([run.predicted_s(scales[run.job.model.name]) for run in runs])


if __name__ == "__main__":
    timed = [run for run in read_runs(sys.argv[1]) if run.is_timed]
    fitted = fit_scale(np.array([run.shares() for run in timed]))
    record = {"runs": [run.name for run in timed], "scale": {key: round(x, 3) for key, x in fitted._asdict().items()}}
    write_whole(TRAINING_SCALE_FILE, json.dumps(record, indent=2) + "\n")
