"""Cross-validation with whole groups held out, and the summary of its errors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Bool

from jaxsim.costs import HeldOutError
from jaxsim.costs.pack import PackError

# Fits to the training rows alone, and predicts a value for each of the test rows, in their order.
Predictor = Callable[[pd.DataFrame, pd.DataFrame], npt.ArrayLike]

LEAST_SIZES = 3  # With fewer, what is left after holding one out cannot give a slope.

_MOST_SINGLE_FOLDS = 24  # Each size left out is a fit, and some profiles have hundreds.
_FOLDS_OF_MANY_SIZES = 8


class Fold(NamedTuple):
    """The rows that one fit trains on, and those that it is tested on."""

    train: Bool[np.ndarray, " rows"]
    test: Bool[np.ndarray, " rows"]


class ErrorSummary(NamedTuple):
    """Absolute relative errors in percent, and how many rows they are of."""

    rows: int
    mean_percent: float
    median_percent: float
    p90_percent: float
    worst_percent: float

    def for_cost_file(self) -> HeldOutError:
        """The figures that a cost file stores for a model's kernels."""
        return HeldOutError(self.rows, self.mean_percent, self.p90_percent, self.worst_percent)

    def for_pack(self) -> PackError:
        """The figures that a pack stores."""
        return PackError(self.rows, *np.round([self.median_percent, self.p90_percent], 2).tolist())


def group_folds(groups: npt.ArrayLike, count: int | None = None, *, shuffle: bool = False) -> list[Fold]:
    """Split rows into folds, keeping each group whole.

    Args:
        groups: Each row's group, as any values that can be sorted.
        count: The most folds, into which the groups are dealt in order. By default, one for each group.
        shuffle: Deal them in a fixed random order.
    """
    names, rank = np.unique(groups, return_inverse=True)
    if shuffle:
        rank = np.random.default_rng(0).permutation(len(names))[rank]
    fold = rank % count if count else rank
    return [Fold(train=fold != held, test=fold == held) for held in np.unique(fold)]


def held_out_predictions(rows: pd.DataFrame, folds: Iterable[Fold], predict: Predictor) -> pd.Series:
    """Predict each fold's test rows from its training rows.

    Returns:
        A prediction for each row that some fold tests, in the order of `rows` and with their index.
    """
    predicted, is_tested = np.zeros(len(rows)), np.zeros(len(rows), bool)
    for train, test in folds:
        if test.any():
            predicted[test] = predict(rows[train], rows[test])
            is_tested |= test
    return pd.Series(predicted, rows.index)[is_tested]


def time_errors(rows: pd.DataFrame, folds: Iterable[Fold], predict: Predictor) -> pd.Series:
    """The relative error of each held-out prediction of `time_s`. The index of `rows` must be unique."""
    predicted_s = held_out_predictions(rows, folds, predict)
    return predicted_s / rows.time_s[predicted_s.index] - 1


def held_out_errors(rows: pd.DataFrame, by: str, predict: Predictor, folds: int | None = None) -> pd.Series:
    """`time_errors` with the sizes in column `by` held out, in so many `folds`. Empty if there are too few sizes."""
    has_enough_sizes = rows[by].nunique() >= LEAST_SIZES
    return time_errors(rows, group_folds(rows[by], folds) if has_enough_sizes else [], predict)


def affordable_folds(sizes: pd.Series) -> int:
    """One fold for each distinct size, or if there are too many, a few folds with several sizes each."""
    return sizes.nunique() if sizes.nunique() <= _MOST_SINGLE_FOLDS else _FOLDS_OF_MANY_SIZES


def summarise(errors: pd.Series) -> ErrorSummary:
    """Summarise relative errors, in which 0.05 is 5%."""
    percent = 100 * errors.abs()
    median, p90 = percent.quantile([0.5, 0.9]).tolist()
    return ErrorSummary(len(percent), float(percent.mean()), median, p90, float(percent.max()))
