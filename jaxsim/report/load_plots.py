"""How the load varied over time and between replicas."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxsim.report import charts
from jaxsim.report.requests import served_of
from jaxsim.serving import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INTERVALS = 300
_TIME_UNITS_S = {"days": 86400.0, "hours": 3600.0, "minutes": 60.0}

Edges = Float[np.ndarray, " edges"]
Samples = Float[np.ndarray, " n"]


def plot_timeline(result: Result) -> "Figure":
    """The requests running and waiting, KV use and TTFT, over equal intervals of the run."""
    served = served_of(result)
    edges_s = np.linspace(served.arrival_s.min(), served.finish_s.max(), _INTERVALS + 1)
    unit, unit_s = next(((name, s) for name, s in _TIME_UNITS_S.items() if edges_s[-1] > 5 * s), ("seconds", 1.0))
    middles = (edges_s[:-1] + edges_s[1:]) / 2 / unit_s
    figure, (running, waiting, kv, ttft) = charts.panels(4, columns=1, height=1.45, sharex=True)
    arrived, scheduled, finished = (
        mean_count_passed(times_s, edges_s) for times_s in (served.arrival_s, served.scheduled_s, served.finish_s)
    )
    for axes, label, count in (running, "running", scheduled - finished), (waiting, "waiting", arrived - scheduled):
        axes.fill_between(middles, count, color=charts.COLORS[axes is waiting], alpha=0.75, linewidth=0)
        axes.set_ylabel(label)
    sampled_s = np.stack([served.first_token_s, served.finish_s], axis=-1).ravel()
    used_percent = served.blocks.ravel() * (100 / int(result.usable_blocks))
    _mean_and_peak(kv, middles, _interval_of(sampled_s, edges_s), used_percent, charts.COLORS[2])
    _mean_and_peak(
        ttft, middles, _interval_of(served.arrival_s, edges_s), served.latencies_ms("ttft"), charts.COLORS[3]
    )
    kv.set_ylabel("KV use, %")
    ttft.set(ylabel="TTFT, ms", xlabel=unit, xlim=edges_s[[0, -1]] / unit_s)
    for axes in running, waiting, kv, ttft:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1))
    figure.align_ylabels()
    return figure


def mean_count_passed(times_s: Samples, edges_s: Edges) -> Float[np.ndarray, " intervals"]:
    """How many of `times_s` have passed, averaged over each interval. It needs no sorting."""
    interval, size = _interval_of(times_s, edges_s), len(edges_s) - 1
    count = np.bincount(interval, minlength=size)
    ahead_s = np.bincount(interval, times_s - edges_s[interval], size)
    return count.cumsum() - ahead_s / np.diff(edges_s)


def _interval_of(times_s: Samples, edges_s: Edges) -> np.ndarray:
    size = len(edges_s) - 1
    return np.minimum(((times_s - edges_s[0]) * (size / (edges_s[-1] - edges_s[0]))).astype(np.int32), size - 1)


def _mean_and_peak(axes: "Axes", middles: np.ndarray, interval: np.ndarray, values: Samples, color: str) -> None:
    count, peak = np.bincount(interval, minlength=len(middles)), np.zeros(len(middles))
    np.maximum.at(peak, interval, values)
    mean = np.bincount(interval, values, len(middles)) / np.where(count, count, np.nan)
    axes.fill_between(middles, peak, step="mid", color=color, alpha=0.3, linewidth=0, label="peak")
    axes.plot(middles, mean, ".-", color=color, label="mean", linewidth=1, markersize=2)
    charts.legend(axes)
