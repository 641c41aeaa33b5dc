"""Cross-validation. Whole sizes are held out, and every fit, knots included, starts again without them."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from jaxsim.costs import HeldOutError

Predictor = Callable[[pd.DataFrame, pd.DataFrame], ArrayLike]  # Training rows and test rows, to the test's times.

_LEAST_SIZES = 3  # With fewer, what is left cannot give a slope.


def held_out_errors(rows: pd.DataFrame, by: str, predict: Predictor, folds: int | None = None) -> pd.Series:
    """Each row's relative error; empty if there are too few sizes to tell.

    The distinct values of column `by` are dealt in order into `folds`, or each left out in turn.
    """
    sizes, rank = np.unique(rows[by], return_inverse=True)
    if len(sizes) < _LEAST_SIZES:
        return pd.Series(dtype=float)
    fold = rank % (folds or len(sizes))
    predicted_s = np.empty(len(rows))
    for held in np.unique(fold):
        predicted_s[fold == held] = predict(rows[fold != held], rows[fold == held])
    return predicted_s / rows.time_s - 1


def summarise(errors: pd.Series) -> HeldOutError:
    percent = 100 * errors.abs()
    return HeldOutError(len(percent), float(percent.mean()), float(percent.quantile(0.9)), float(percent.max()))
