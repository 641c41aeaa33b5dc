"""Plots of a sweep: the trade-off between two metrics, and the effect of each variable."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsim.report import charts
from jaxsim.search import Objective
from jaxsim.search.sweep_table import undominated

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 20_000
_CHARACTERS_ACROSS = 30  # Longer tick labels are slanted.
_LOG_RATIO = 30  # An axis whose values span a larger ratio is logarithmic.
_MOST_LEVELS = 12  # A variable with more values is cut into ranges.


def plot_trade_off(
    table: pd.DataFrame, across: Objective, up: Objective, describe: Callable[[Any], str] | None = None
) -> "Figure":
    """Valid designs by two metrics, with the front of the feasible ones. `describe` names a design from its row."""
    x, y = (table[goal.metric].to_numpy(float, na_value=np.nan) for goal in (across, up))
    is_feasible, is_valid = table["feasible"].to_numpy(bool), (table["reason"] == "").to_numpy(bool)
    losses = (np.where(is_feasible, -each if goal.maximize else each, np.nan) for each, goal in ((x, across), (y, up)))
    front = _thinned(undominated(*losses), charts.MOST_VECTOR_POINTS)
    others = _thinned(np.setdiff1d(np.flatnonzero(is_valid), front, assume_unique=True), MOST_POINTS)
    figure, (axes,) = charts.panels(height=4.2)
    if len(broken := others[~is_feasible[others]]):
        charts.points(axes, x[broken], y[broken], color="#ecc3c9", label="breaks a constraint")
    shown = np.concatenate([front, others[is_feasible[others]]])
    labels = [describe(row) for row in table.iloc[front].to_dict("records")] if describe else []
    charts.front(axes, x[shown], y[shown], np.arange(len(shown)) < len(front), labels)
    axes.set(xlabel=across.metric, ylabel=up.metric, xscale=_scale(x[is_valid]), yscale=_scale(y[is_valid]))
    return figure


def plot_effects(table: pd.DataFrame, goal: Objective, variables: Mapping[str, Callable[[Any], str]]) -> "Figure":
    """For each value of each variable, a metric's range over the valid designs, and the best that is feasible.

    `variables` maps each one's name to the function that writes its values.
    """
    valid = (table["reason"] == "").to_numpy(bool)
    values = table[goal.metric][valid].astype(float)
    feasible = values.where(table["feasible"][valid])
    width = charts.WIDTH_INCHES * min(max(len(variables), 2), 3) / 3
    figure, panels = charts.panels(len(variables), columns=3, height=3.0, width=width, sharey=True)
    for axes, (name, written) in zip(panels, variables.items(), strict=True):
        levels = _levels(table[name][valid])
        spread = values.groupby(levels).agg(["min", "median", "max"])
        best = feasible.groupby(levels).agg("max" if goal.maximize else "min")
        _draw_ranges(axes, spread, best, [charts.shortened(written(level)) for level in spread.index.tolist()])
        axes.set(title=name, yscale=_scale(values.to_numpy()))
    for axes in panels[::3]:
        axes.set_ylabel(str(goal.metric))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=3, frameon=False, fontsize=9)
    return figure


def _draw_ranges(axes: "Axes", spread: pd.DataFrame, best: pd.Series, labels: list[str]) -> None:
    places = np.arange(len(labels))
    axes.vlines(places, spread["min"], spread["max"], color="#cfd6dd", linewidth=7, label="range")
    axes.plot(places, spread["median"], "_", color=charts.GREY, markersize=11, label="median")
    axes.plot(places, best, "o-", color=charts.COLORS[0], markersize=4, linewidth=1, label="best feasible")
    axes.set_xticks(places, labels)
    if sum(map(len, labels)) + len(labels) > _CHARACTERS_ACROSS:
        axes.set_xticklabels(labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.grid(False, axis="x")


def _levels(column: pd.Series) -> pd.Series:
    """Each value, or if there are many numbers, the least of its range."""
    if not pd.api.types.is_numeric_dtype(column) or column.nunique() <= _MOST_LEVELS:
        return column
    starts = np.unique(np.quantile(column, np.arange(_MOST_LEVELS) / _MOST_LEVELS, method="lower"))
    return pd.Series(starts[np.searchsorted(starts, column, side="right") - 1], column.index)


def _thinned(index: np.ndarray, most: int) -> np.ndarray:
    """Both ends, and a random choice of the rest. Even steps through a grid could miss some of a variable's values."""
    if len(index) <= most:
        return index
    inner = np.random.default_rng(0).choice(len(index) - 2, most - 2, replace=False) + 1
    return index[np.r_[0, np.sort(inner), -1]]


def _scale(values: np.ndarray) -> str:
    return "log" if len(values) and np.nanmax(values) > _LOG_RATIO * np.nanmin(values) > 0 else "linear"
