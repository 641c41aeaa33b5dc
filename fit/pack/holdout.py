"""Holding out whole shapes, or for collectives whole message sizes."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from jaxsim.costs.pack import PackError

# The columns whose combinations are held out together, and how many of the folds are fitted. Operators with
# hundreds of shapes need only one fold.
_HELD_OUT = {
    "gemm": (["n", "k"], 1),
    "prefill": (["heads", "kv_heads"], 1),
    "decode": (["heads", "kv_heads"], 1),
    "mla_prefill": (["heads"], 2),
    "mla_decode": (["heads"], 2),
    "moe": (["hidden_size", "intermediate_size", "experts", "experts_per_token"], 4),
    "collectives": (["bytes"], 4),
}
_FOLDS = 4

Predictor = Callable[[pd.DataFrame, pd.DataFrame], ArrayLike]


def held_out_errors(operator: str, rows: pd.DataFrame, predict: Predictor) -> pd.Series:
    """The relative error of each row that was held out; empty if there are too few shapes."""
    columns, fitted_folds = _HELD_OUT[operator]
    rank = rows.groupby(columns).ngroup().to_numpy()
    if rank.max() + 1 < _FOLDS:
        return pd.Series(dtype=float)
    if fitted_folds == 1:  # Dealt in order, a grid of shapes could put a whole column in the fold.
        rank = np.random.default_rng(0).permutation(rank.max() + 1)[rank]
    errors = []
    for fold in range(fitted_folds):
        held = (rank + 1) % _FOLDS == _FOLDS - 1 - fold
        errors.append(predict(rows[~held], rows[held]) / rows.time_s[held] - 1)
    return pd.concat(errors)


def summarise(errors: pd.Series) -> PackError:
    percent = 100 * errors.abs()
    return PackError(len(percent), round(float(percent.median()), 2), round(float(percent.quantile(0.9)), 2))
