"""Fitting again without some of the measurements, to score on those."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxsim.fit.calibration.solver import Estimate, fit_terms
from jaxsim.fit.calibration.terms import Changes, Term

COMPARED = ["id", "metric", "measured", "before", "after"]
_MOST_FOLDS = 10


class Fit(NamedTuple):
    terms: Sequence[Term]  # Those that go into the costs. The estimate may have more after them.
    estimate: Estimate
    fitted: pd.DataFrame  # `COMPARED`, in sample.
    held_out: pd.DataFrame
    method: str  # How that was held out.


def folds_of(labels: Sequence[object]) -> Int[np.ndarray, " cases"]:
    """Cases of one label stay together."""
    return pd.factorize(np.array(labels, dtype=object))[0] % _MOST_FOLDS


def fold_method(labels: Sequence[object], unit: str) -> str:
    count = len(set(labels))
    if count == 1:
        return f"nothing, since there is only one {unit}"
    return f"each of {count} {unit}s left out in turn" + (f", in {_MOST_FOLDS} folds" if count > _MOST_FOLDS else "")


def without_each_fold(
    terms: Sequence[Term], estimate: Estimate, folds: Int[np.ndarray, " cases"], rows_by_case: Sequence[int]
) -> Iterator[tuple[Bool[np.ndarray, " cases"], Changes]]:
    """A fold's cases, and the changes fitted to the others. These fits run on the simulator's tangent."""
    noise = estimate.tangent.fixed_noise
    for fold in range(folds.max() + 1 if folds.any() else 0):
        kept = noise._replace(weight=noise.weight * np.repeat(folds != fold, rows_by_case))
        yield folds == fold, fit_terms(terms, estimate.tangent._replace(fixed_noise=kept)).changes
