"""Plots of how the load varied over time and between replicas."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from jaxsim.report import charts
from jaxsim.report.requests import WAITING, served_of
from jaxsim.serving import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INTERVALS = 300
_MOST_BARS = 32
_BY_REPLICA = {  # By title: the column of `Result.replicas`, and the factor to the plot's unit.
    "Requests": ("requests", 1),
    "Busy, %": ("busy", 100),
    "Peak KV use, %": ("peak_kv_cache_usage", 100),
    "Mean TTFT, ms": ("mean_ttft_ms", 1),
}
_TIME_UNITS_S = {"days": 86400.0, "hours": 3600.0, "minutes": 60.0, "seconds": 1.0}
_LEAST_UNITS = 5  # The time axis is in the largest unit of which the run lasts so many.

Edges = Float[np.ndarray, " edges"]
Samples = Float[np.ndarray, " samples"]


def plot_timeline(result: Result) -> "Figure":
    """Plot the requests running and waiting, KV use and TTFT, over equal intervals of a run.

    Args:
        result: One run, as `jaxsim.simulate` returns it.

    Returns:
        A matplotlib figure.
    """
    served = served_of(result).require_any()
    edges_s = np.linspace(served.arrival_s.min(), served.finish_s.max(), _INTERVALS + 1)
    unit = next((name for name, size_s in _TIME_UNITS_S.items() if edges_s[-1] > _LEAST_UNITS * size_s), "seconds")
    unit_s = _TIME_UNITS_S[unit]
    middles = (edges_s[:-1] + edges_s[1:]) / 2 / unit_s
    figure, (running, waiting, kv, ttft) = charts.panels(4, columns=1, height=1.45, sharex=True)
    counts = {running: np.zeros(_INTERVALS), waiting: np.zeros(_INTERVALS)}
    for name, (start_s, end_s) in served.phases().items():
        in_phase = mean_count_passed(start_s, edges_s) - mean_count_passed(end_s, edges_s)
        counts[waiting if name in WAITING else running] += in_phase
    for (axes, count), label, color in zip(counts.items(), ("running", "waiting"), charts.COLORS, strict=False):
        axes.fill_between(middles, count, color=color, alpha=0.75, linewidth=0)
        axes.set_ylabel(label)
    sampled_s = np.stack([served.first_token_s, served.finish_s], axis=-1).ravel()
    used_percent = served.blocks.ravel() * (100 / int(result.usable_blocks))
    _mean_and_peak(kv, middles, _interval_of(sampled_s, edges_s), used_percent, charts.GREEN)
    _mean_and_peak(ttft, middles, _interval_of(served.arrival_s, edges_s), served.latencies_ms("ttft"), charts.RED)
    kv.set_ylabel("KV use, %")
    ttft.set(ylabel="TTFT, ms", xlabel=unit, xlim=edges_s[[0, -1]] / unit_s)
    for axes in running, waiting, kv, ttft:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1))
    figure.align_ylabels()
    return figure


def plot_replicas(result: Result) -> "Figure":
    """Plot each replica's requests, the share of the run that it was busy, its peak KV use and its mean TTFT.

    Args:
        result: One run, as `jaxsim.simulate` returns it.

    Returns:
        A matplotlib figure, with a row for each pool.
    """
    pools = result.replicas().groupby("pool", sort=False)
    figure, panels = charts.panels(len(pools) * len(_BY_REPLICA), columns=len(_BY_REPLICA), height=2.3)
    for row, (pool, replicas) in enumerate(pools):
        for axes, (title, (column, unit)) in zip(panels[row * len(_BY_REPLICA) :], _BY_REPLICA.items(), strict=False):
            values, color = unit * replicas[column].to_numpy(), charts.COLORS[row]
            if len(values) <= _MOST_BARS:
                axes.bar(range(len(values)), values, color=color)
            else:
                axes.stairs(values, np.arange(len(values) + 1) - 0.5, fill=True, color=color, rasterized=True)
            axes.set(title=title, xlabel="replica" if len(pools) == 1 else f"{pool} replica")
            axes.set_ylim(0, 100 if unit == 100 else None)
            axes.locator_params("x", integer=True, min_n_ticks=1, nbins=5)
            axes.grid(False, axis="x")
    return figure


def mean_count_passed(times_s: Samples, edges_s: Edges) -> Float[np.ndarray, " intervals"]:
    """How many of `times_s` have passed, averaged over each interval. It needs no sorting."""
    interval, size = _interval_of(times_s, edges_s), len(edges_s) - 1
    count = np.bincount(interval, minlength=size)
    ahead_s = np.bincount(interval, times_s - edges_s[interval], size)
    return count.cumsum() - ahead_s / np.diff(edges_s)


def _interval_of(times_s: Samples, edges_s: Edges) -> Int[np.ndarray, " samples"]:
    """The interval of each time, between evenly spaced edges."""
    size = len(edges_s) - 1
    return np.minimum(((times_s - edges_s[0]) * (size / (edges_s[-1] - edges_s[0]))).astype(np.int32), size - 1)


def _mean_and_peak(axes: "Axes", middles: np.ndarray, interval: np.ndarray, values: Samples, color: str) -> None:
    count, peak = np.bincount(interval, minlength=len(middles)), np.zeros(len(middles))
    np.maximum.at(peak, interval, values)
    mean = np.bincount(interval, values, len(middles)) / np.where(count, count, np.nan)
    axes.fill_between(middles, peak, step="mid", color=color, alpha=0.3, linewidth=0, label="peak")
    axes.plot(middles, mean, ".-", color=color, label="mean", linewidth=1, markersize=2)
    charts.legend(axes)
