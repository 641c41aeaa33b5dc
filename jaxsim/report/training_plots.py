"""Plots of where a training iteration's time, memory and traffic go."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsim.report import charts
from jaxsim.topology import Traffic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS = 128
_PATHS = {"hb": "inside an HB domain", "rail": "along a rail", "cross_rail": "across rails"}


def plot_parts(rows: dict[str, dict[str, float]], unit: str, limit: float | None = None) -> "Figure":
    """A stacked bar of each row's parts, with a line at `limit`."""
    parts = {part for row in rows.values() for part, size in row.items() if size}
    figure, (axes,) = charts.panels(height=0.8 + max(0.32 * len(rows), 0.19 * len(parts)))
    charts.stacked_bars(axes, rows)
    if limit is not None:
        axes.axvline(limit, color="black", linestyle="--", linewidth=1, label="limit")
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.03 * limit))
    axes.set_xlabel(unit)
    charts.legend(axes)
    return figure


def plot_traffic(traffic: Traffic) -> "Figure":
    """Plot who sends to whom, and the shares of all bytes by parallel dimension and by path.

    Args:
        traffic: From `jaxsim.training.iteration_traffic` or `jaxsim.topology.traffic_matrix`.

    Returns:
        A matplotlib figure.
    """
    figure, (pairs, shares) = charts.panels(2, height=4.0, width_ratios=(3, 2))
    sent_gb, gpus = traffic.heat_map(_BINS) / 1e9, traffic.gpus
    sent_gb[sent_gb == 0] = np.nan
    charts.heat_map(pairs, sent_gb, "GB an iteration; white is none", norm="log", extent=(0, gpus, gpus, 0))
    pairs.set(xlabel="receiving GPU", ylabel="sending GPU")
    if gpus > _BINS:
        pairs.set_title(f"Summed over blocks of about {gpus / _BINS:,.0f} GPUs")
    by_path = traffic.bytes_by_path()
    by_label = {label.upper(): 100 * share for label, share in traffic.shares().items()}
    percent = by_label | {_PATHS[path]: 100 * sent / sum(by_path.values()) for path, sent in by_path.items()}
    charts.bars(shares, percent, ".1f", [charts.COLORS[0]] * len(by_label) + [charts.COLORS[1]] * len(by_path))
    shares.set(xlabel="% of all bytes", xticks=range(0, 101, 25))
    return figure
