"""Holding out whole shapes, or for collectives whole message sizes."""

import numpy as np
import pandas as pd

from jaxsim.costs.pack import PackError
from jaxsim.fit.holdout import Predictor

_FOLDS = 4
# The columns whose combinations are held out together.
_HELD_OUT = {
    "gemm": ["n", "k"],
    **{operator: ["heads", "kv_heads"] for operator in ("prefill", "decode")},
    **{operator: ["heads"] for operator in ("mla_prefill", "mla_decode")},
    "moe": ["hidden_size", "intermediate_size", "experts", "experts_per_token"],
    "collectives": ["bytes"],
}
_MANY_SHAPES = ("gemm", "prefill", "decode")  # So many that one fold tells enough.


def held_out_errors(part: str, rows: pd.DataFrame, predict: Predictor) -> pd.Series:
    """The relative error of each row that was held out; empty if there are too few shapes."""
    rank = rows.groupby(_HELD_OUT[part]).ngroup().to_numpy()
    if rank.max() + 1 < _FOLDS:
        return pd.Series(dtype=float)
    if part in _MANY_SHAPES:  # Dealt in order, a grid of shapes could put a whole column in the fold.
        rank = np.random.default_rng(0).permutation(rank.max() + 1)[rank]
    kernel = rows.groupby(list(rows.filter(regex="precision$|^kind$|^gpus$"))).ngroup()
    errors = [pd.Series(dtype=float)]
    for fold in range(1 if part in _MANY_SHAPES else _FOLDS):
        train = rank % _FOLDS != fold
        test = ~train & kernel.isin(kernel[train])  # A kernel with no row left cannot be asked.
        if test.any():
            errors.append(predict(rows[train], rows[test]) / rows.time_s[test] - 1)
    return pd.concat(errors)


def summarise(errors: pd.Series) -> PackError:
    median, p90 = (100 * errors.abs()).quantile([0.5, 0.9]).round(2).tolist()
    return PackError(len(errors), median, p90)
