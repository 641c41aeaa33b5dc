"""Plots of how long requests took, where that time went, and what it depends on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.report import charts
from jaxsim.report.requests import served_of
from jaxsim.serving import Result, Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2el": "End to end"}
# Evenly spaced, and closer in the tail, so that a curve has as many points for any number of requests.
_FRACTIONS = np.union1d(np.linspace(0, 1, 201), 1 - np.geomspace(1e-4, 0.01, 20))
_GROUPS = {"all": 0.0, "slowest 10%": 0.9, "slowest 1%": 0.99}  # The quantile at which each starts.
_LOG_SCALE_RATIO = 20  # Latencies that span more than this factor get a log axis.
_ELASTIC = {
    "mean_ttft_ms": "Mean TTFT",
    "p99_ttft_ms": "p99 TTFT",
    "mean_tpot_ms": "Mean TPOT",
    "output_throughput": "Output tokens/s",
}


def plot_latencies(results: Result | Mapping[str, Result], slo: Slo | None = None) -> "Figure":
    """Plot the cumulative distributions of TTFT, TPOT and end-to-end latency.

    Args:
        results: One run, as `jaxsim.simulate` returns it, or several by the name to show for each.
        slo: Limits to mark. By default, none.

    Returns:
        A matplotlib figure.
    """
    by_name = results if isinstance(results, Mapping) else {"": results}
    runs = {name: served_of(result) for name, result in by_name.items()}
    figure, panels = charts.panels(len(_LATENCIES), height=2.9, sharey=True)
    for axes, (latency, title) in zip(panels, _LATENCIES.items(), strict=True):
        for name, served in runs.items():
            _distribution(axes, served.latencies_ms(latency), charts.shortened(name))
        if (limit_s := getattr(slo, f"{latency}_s", None)) is not None:
            axes.axvline(1e3 * float(limit_s), color="black", linestyle="--", linewidth=1)
            title += f", SLO {1e3 * float(limit_s):,g} ms"
        axes.set(title=title, xlabel="ms", ylim=(0, 102))
        low_ms, high_ms = axes.dataLim.intervalx
        if high_ms > _LOG_SCALE_RATIO * low_ms > 0:
            axes.set_xscale("log")
        else:
            axes.set_xlim(0, 1.05 * max(high_ms, 1e-3))
            axes.locator_params("x", nbins=5)
    panels[0].set_ylabel("% of requests")
    if isinstance(results, Mapping):
        charts.legend(panels[-1])
    return figure


def _distribution(axes: "Axes", samples_ms: np.ndarray, label: str) -> None:
    values_ms = np.quantile(np.sort(samples_ms), _FRACTIONS, method="inverted_cdf") if len(samples_ms) else samples_ms
    axes.plot(values_ms, 100 * _FRACTIONS[: len(values_ms)], label=label, linewidth=1.6)


def plot_phases(result: Result) -> "Figure":
    """Plot the mean time in each phase, for all requests and for the slowest 10% and 1%.

    Args:
        result: One run, as `jaxsim.simulate` returns it.

    Returns:
        A matplotlib figure.
    """
    served = served_of(result).require_any()
    figure, panels = charts.panels(2, height=1.9, sharey=True)
    for axes, latency in zip(panels, ("ttft", "e2el"), strict=True):
        samples_ms, phases = served.latencies_ms(latency), served.phases()
        if latency == "ttft":
            del phases["decode"]
        rows = {}
        for group, fraction in _GROUPS.items():
            chosen = samples_ms >= np.quantile(samples_ms, fraction)
            rows[group] = {
                name: 1e3 * float(np.mean(end - start, where=chosen)) for name, (start, end) in phases.items()
            }
        charts.stacked_bars(axes, rows, keep_empty=True)
        axes.set(title=_LATENCIES[latency], xlabel="ms")
        axes.locator_params("x", nbins=5)
    charts.legend(panels[-1])
    return figure


def plot_elasticities(elasticity: Mapping[str, Mapping[str, float]]) -> "Figure":
    """Plot the percent change in the main statistics for 1% more of each input.

    Args:
        elasticity: What `jaxsim.elasticities` returns.

    Returns:
        A matplotlib figure.
    """
    shown = {title: elasticity[name] for name, title in _ELASTIC.items()}
    figure, panels = charts.panels(len(shown), height=0.9 + 0.25 * len(shown["Mean TTFT"]), sharey=True)
    for axes, (title, by_input) in zip(panels, shown.items(), strict=True):
        colors = [charts.ORANGE if each < 0 else charts.BLUE for each in by_input.values()]
        charts.bars(axes, by_input, "+z.2f", colors)
        low, high = min(0.0, *by_input.values()), max(0.0, *by_input.values())
        room = 0.35 * max(high - low, 0.1)
        axes.set(title=title, xlim=(low - room * (1.3 if low < 0 else 0.1), high + 1.3 * room), xlabel="% for 1% more")
        axes.axvline(0, color=charts.GREY, linewidth=0.8)
        axes.locator_params("x", nbins=4)
    return figure
