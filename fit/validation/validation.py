"""Predictions beside measurements, and what follows from them."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

ROW_COLUMNS = ["id", "metric", "measured", "predicted", "reason", "cell"]
_CONFIDENCE = 0.95


class Distributions(NamedTuple):
    """One trial's latencies by request, in seconds, under ttft, tpot and e2el."""

    id: str
    cell: str
    measured_s: dict[str, np.ndarray] | None
    predicted_s: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    rows: pd.DataFrame  # `ROW_COLUMNS`. Where `predicted` is NaN, `reason` says why.
    # For runs, by name: `trials`, the largest `p99_queue_wait_s` of them, whether it was `measured`, and `diagnostic`.
    cells: pd.DataFrame
    distributions: list[Distributions]
    notes: list[str]

    @functools.cached_property
    def scored(self) -> pd.DataFrame:
        """The rows that have both values, with `error_percent`."""
        return scored(self.rows, "predicted")

    @functools.cached_property
    def bias(self) -> pd.DataFrame:
        """By cell and metric: the mean of its `trials`' own errors, and Student's 95% interval if there are several."""
        errors = self.scored.groupby(["cell", "metric"], sort=False).error_percent
        bias, trials = errors.mean(), errors.size()
        margin = errors.sem() * stdtrit(trials - 1, (1 + _CONFIDENCE) / 2)
        return pd.DataFrame(
            {"trials": trials, "bias_percent": bias, "low_percent": bias - margin, "high_percent": bias + margin}
        )

    @property
    def errors(self) -> pd.DataFrame:
        """By metric, over all rows."""
        return error_table(self.scored)


def scored(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    usable = rows[(rows.measured > 0) & rows[column].notna()]
    return usable.assign(error_percent=100 * (usable[column] / usable.measured - 1))


def error_table(rows: pd.DataFrame) -> pd.DataFrame:
    """All but the bias are of the errors' sizes."""
    signed = rows.error_percent.groupby(rows.metric, sort=False)
    sizes = rows.error_percent.abs().groupby(rows.metric, sort=False)
    percents = {
        "mean": sizes.mean(),
        "median": sizes.median(),
        "p90": sizes.quantile(0.9),
        "worst": sizes.max(),
        "bias": signed.mean(),
    }
    return pd.DataFrame({"rows": sizes.size()} | {f"{name}_percent": each for name, each in percents.items()})
