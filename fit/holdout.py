"""Cross-validation. Whole sizes are held out, and every fit, knots included, starts again without them."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from jaxsim.costs import HeldOutError

Predictor = Callable[[pd.DataFrame, pd.DataFrame], ArrayLike]  # Training rows and test rows, to the test's times.

LEAST_SIZES = 3  # With fewer, what is left cannot give a slope.
_MOST_SINGLY = 24  # Each size left out is a fit, and some profiles have hundreds.
_FOLDS_OF_MANY = 8


def affordable_folds(sizes: pd.Series) -> int:
    """One for each size, or if there are too many, a few with several sizes each."""
    return sizes.nunique() if sizes.nunique() <= _MOST_SINGLY else _FOLDS_OF_MANY


def held_out_errors(rows: pd.DataFrame, by: str, predict: Predictor, folds: int | None = None) -> pd.Series:
    """Each row's relative error; empty if there are too few sizes to tell.

    The distinct values of column `by` are dealt in order into `folds`, or each left out in turn.
    """
    sizes, rank = np.unique(rows[by], return_inverse=True)
    if len(sizes) < LEAST_SIZES:
        return pd.Series(dtype=float)
    fold = rank % (folds or len(sizes))
    predicted_s = np.empty(len(rows))
    for held in np.unique(fold):
        predicted_s[fold == held] = predict(rows[fold != held], rows[fold == held])
    return predicted_s / rows.time_s - 1


def summarise(errors: pd.Series) -> HeldOutError:
    percent = 100 * errors.abs()
    return HeldOutError(len(percent), float(percent.mean()), float(percent.quantile(0.9)), float(percent.max()))
