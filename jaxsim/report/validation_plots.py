"""Plots of predictions against measurements."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxsim.fit.observation import LATENCIES, LATENCY_KEY
from jaxsim.fit.validation import Distributions
from jaxsim.report import charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARES = np.linspace(0, 1, 401)


def cdfs(trials: Sequence[Distributions], rows: pd.DataFrame) -> "Figure":
    """Each latency's distribution in each trial. A summary's percentiles, from `rows`, are dots."""
    figure, panels = charts.panels(len(LATENCIES), sharey=True)
    summaries = rows[rows.id.isin([trial.id for trial in trials if trial.measured_s is None])]
    for axes, latency in zip(panels, LATENCIES, strict=True):
        for trial in trials:
            sides = {"measured": trial.measured_s, "predicted": trial.predicted_s}
            for color, (side, samples_s) in zip(charts.COLORS, sides.items(), strict=False):
                if samples_s is not None and len(samples_s[latency]):
                    label = side if trial is trials[0] else None
                    axes.plot(1e3 * np.quantile(samples_s[latency], _SHARES), _SHARES, color=color, lw=1.2, label=label)
        dots = [
            (value_ms, 0.5 if key["rank"] == "median" else float(key["rank"][1:]) / 100)
            for metric, value_ms in zip(summaries.metric, summaries.measured, strict=True)
            if (key := LATENCY_KEY.fullmatch(metric))
            and key["latency"] == latency
            and key["rank"] not in ("mean", "std")
        ]
        if dots:
            charts.points(axes, *zip(*dots, strict=True), color=charts.COLORS[0], label="measured")
        axes.set(
            xlabel=f"{latency.upper().replace('E2EL', 'E2E')}, ms", xscale="log" if latency == "ttft" else "linear"
        )
    panels[0].set_ylabel("share of requests")
    charts.legend(panels[-1], loc="lower right")
    return figure


def parity(rows: pd.DataFrame, columns: Mapping[str, str]) -> "Figure":
    """Predicted against measured: a panel for each kind of latency, with a series for each label in `columns`."""
    kinds = rows.metric.str.replace(r"^[a-z0-9.]+_(?=\w+_ms$)", "", regex=True)
    figure, panels = charts.panels(kinds.nunique(), columns=3, height=3.6, width=min(10.0, 4.5 * kinds.nunique()))
    for axes, (kind, own) in zip(panels, rows.groupby(kinds, sort=False), strict=True):
        name, _, unit = str(kind).rpartition("_")
        charts.parity(axes, {label or name: (own.measured, own[column]) for label, column in columns.items()}, unit)
        axes.set_title(name.upper() if unit == "ms" else name)
    return figure


def shifts(checks: pd.DataFrame) -> "Figure":
    """The candidate's absolute bias against the baseline's, for each check of a verdict."""
    figure, (axes,) = charts.panels(height=4.0, width=6.0)
    for passed, label, color in ((True, "holds", charts.COLORS[0]), (False, "fails", charts.COLORS[3])):
        own = checks[checks.passed == passed]
        charts.points(axes, own.baseline_percent.abs(), own.candidate_percent.abs(), color=color, label=label)
    axes.axline((0, 0), slope=1, color=charts.GREY, linewidth=0.8)
    axes.set(xlabel="baseline's absolute bias, %", ylabel="candidate's absolute bias, %")
    charts.legend(axes)
    return figure
