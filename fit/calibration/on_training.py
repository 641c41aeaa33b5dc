"""Calibrating on training runs."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxsim.fit.calibration.holdout import COMPARED, Fit, fold_method, folds_of
from jaxsim.fit.calibration.solver import fit_terms
from jaxsim.fit.calibration.terms import Changes
from jaxsim.fit.training import TERMS, TrainingModel
from jaxsim.fit.training_table import Run


def fit_training(runs: Sequence[Run], fields: Sequence[str]) -> Fit:
    """A layout that was searched stays as the search chose it before the fit."""
    terms = [each for each in TERMS if each.name in fields]
    is_free = np.array([each in terms for each in TERMS])
    shares = np.array([run.shares(run.job.scale) for run in runs])
    free, fixed = shares[:, is_free], shares[:, ~is_free].sum(axis=1)
    before_s = [float(run.predicted_s()) for run in runs]

    def compared(chosen: Sequence[bool], changes: Changes) -> list[tuple[str, str, float, float, float]]:
        factors = {each.name: factor for each, factor in zip(terms, np.exp(changes), strict=True)}
        return [
            (run.name, "iteration_s", run.measured_s, old_s, float(run.predicted_s(run.job.scale.times(factors))))
            for run, old_s in itertools.compress(zip(runs, before_s, strict=True), chosen)
        ]

    models = [run.job.model.name for run in runs]
    labels, unit = (models, "model") if len(set(models)) > 1 else (range(len(runs)), "run")
    folds, held_out = folds_of(labels), []
    for fold in range(folds.max() + 1 if folds.any() else 0):
        kept = folds != fold
        held_out += compared(~kept, fit_terms(terms, TrainingModel(free[kept], fixed[kept])).changes)
    estimate = fit_terms(terms, TrainingModel(free, fixed))
    fitted = pd.DataFrame(compared([True] * len(runs), estimate.changes), columns=COMPARED)
    method = f"{fold_method(labels, unit)}; 'before' has the shipped ratios, fitted to Korthikanti et al.'s 8 runs"
    return Fit(terms, estimate, fitted, pd.DataFrame(held_out, columns=COMPARED), method)
