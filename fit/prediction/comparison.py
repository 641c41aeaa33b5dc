"""A prediction beside its measurement, and the summary of their errors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from jaxsim.fit.holdout import ErrorSummary, summarise
from jaxsim.fit.observation import Observation
from jaxsim.serving import Result

ROW_COLUMNS = ["id", "metric", "measured", "predicted", "reason", "cell"]


class Prediction(NamedTuple):
    """What the simulator gives for one observation."""

    observation: Observation
    values: dict[str, float]  # For those of the measured statistics that it gives.
    reason: str = ""  # Why there are no values.
    result: Result | None = None  # The simulation of a serving run.


def comparison_rows(predictions: Sequence[Prediction]) -> pd.DataFrame:
    """A row of `ROW_COLUMNS` for each measured value. Where `predicted` is NaN, `reason` says why."""
    rows = []
    for observation, values, reason, _ in predictions:
        for metric, measured in observation.measured.statistics.items():
            why = "" if metric in values else reason or "A simulation does not give this statistic."
            rows.append((observation.id, metric, measured, values.get(metric, math.nan), why, observation.cell))
    return pd.DataFrame(rows, columns=ROW_COLUMNS)


def scored(rows: pd.DataFrame, column: str = "predicted") -> pd.DataFrame:
    """The rows that have both a measured value and one in `column`, with its signed `error_percent`."""
    usable = rows[(rows.measured > 0) & rows[column].notna()]
    return usable.assign(error_percent=100 * (usable[column] / usable.measured - 1))


def error_summary(rows: pd.DataFrame, column: str = "predicted") -> pd.DataFrame:
    """Summarise the errors of `column` against `measured`.

    Returns:
        By metric: the number of `rows`; the `mean_percent`, `median_percent`, `p90_percent` and `worst_percent` of
        the absolute errors; and `bias_percent`, the mean of the signed ones.
    """
    by_metric = scored(rows, column).groupby("metric", sort=False).error_percent
    summaries = [summarise(percent / 100) for _, percent in by_metric]
    bias = by_metric.mean()
    return pd.DataFrame(summaries, bias.index, list(ErrorSummary._fields)).assign(bias_percent=bias)


def mean_error_percent(rows: pd.DataFrame, column: str = "predicted") -> float | None:
    """The mean absolute error of `column` over all metrics together, or None if no row can be scored."""
    errors = scored(rows, column).error_percent
    return float(errors.abs().mean()) if len(errors) else None
