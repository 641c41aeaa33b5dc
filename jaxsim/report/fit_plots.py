"""Plots of fitted costs beside the measurements that they were fitted to."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsim.costs import Costs, KernelCosts
from jaxsim.costs.pack import OPERATORS
from jaxsim.fit.kernels.operators import attention_work, chunks_s, columns
from jaxsim.fit.kernels.pack import predicted_s, with_projections
from jaxsim.fit.profiles.base import Family, Profile
from jaxsim.report import charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES: dict[Family, str] = {
    "prefill": "Prefill attention",
    "decode": "Decode attention",
    "mixed": "Mixed attention",
    "chunks": "Several prefills",
    "layer": "Dense layers",
    "head": "Output head",
    "moe": "MoE",
}
_CONTEXTS_SHOWN = 5
_POINTS_A_LINE = 100
_MS_PER_S = 1e3
_FIT_COLUMNS, _PREFILL_COLUMNS = 3, 2


class _Times(NamedTuple):
    measured_s: Any
    predicted_s: Any


_Panels = dict[str, dict[str, _Times]]  # By title, and then by the label in the legend.


def plot_fit(costs: Costs, profile: Profile) -> "Figure":
    """Plot each operator's predicted against its measured times, on the rows that were fitted."""
    times = _model_panels(costs, profile) | _pack_panels(costs, profile)
    width = 3.4 * min(len(times), _FIT_COLUMNS)
    figure, panels = charts.panels(len(times), columns=_FIT_COLUMNS, height=3.3, width=width)
    for axes, (title, groups) in zip(panels, times.items(), strict=True):
        charts.parity(axes, {label: tuple(_MS_PER_S * np.asarray(each)) for label, each in groups.items()}, "ms")
        axes.set_title(title)
    return figure


def plot_prefill(costs: Costs, profile: Profile) -> "Figure":
    """Plot one request's prefill attention by chunk size, at a few contexts: measured points and fitted lines."""
    fitted = {degree: each.attention.prefill for degree, each in costs.by_degree.items() if each.attention.prefill}
    width = 5.0 * min(len(fitted), _PREFILL_COLUMNS)
    figure, panels = charts.panels(len(fitted), columns=_PREFILL_COLUMNS, height=3.4, width=width)
    for axes, (degree, prefill) in zip(panels, fitted.items(), strict=True):
        rows = profile.by_degree[degree]["prefill"]
        contexts = np.unique(rows.cached)
        shown = np.unique(np.quantile(contexts, np.linspace(0, 1, _CONTEXTS_SHOWN), method="nearest"))
        tokens = np.geomspace(rows.tokens.min(), rows.tokens.max(), _POINTS_A_LINE)
        for cached, color in zip(shown, charts.COLORS, strict=False):
            size, time_s = columns(rows[rows.cached == cached], "tokens", "time_s")
            charts.points(axes, size, _MS_PER_S * time_s, color=color, markersize=4)
            fitted_s = prefill(tokens, np.full_like(tokens, cached))
            axes.plot(tokens, _MS_PER_S * fitted_s, color=color, lw=1, label=f"{cached:,.0f}")
        axes.set(title=f"TP {degree}", xscale="log", yscale="log", xlabel="tokens in the chunk", ylabel="ms a layer")
        charts.legend(axes, title="cached")
    return figure


def _model_panels(costs: Costs, profile: Profile) -> _Panels:
    panels: _Panels = defaultdict(dict)
    for family, title in _TITLES.items():
        for degree, kernels in costs.by_degree.items():
            rows = profile.by_degree[degree].get(family)
            if rows is not None and (times_s := _fitted_s(kernels, family, rows)) is not None:
                panels[title][f"TP {degree}"] = _Times(rows.time_s, times_s)
    return panels


def _fitted_s(kernels: KernelCosts, family: Family, rows: pd.DataFrame) -> Any:
    """The times that `kernels` give the rows, or None if the family was not fitted to them."""
    attention = kernels.attention
    match family:
        case "layer" | "head" if curve := getattr(kernels, family):
            return curve(*columns(rows, "size"))
        case "moe" if kernels.moe and kernels.moe.shards == 1:
            return kernels.moe(*columns(rows, "assignments", "experts"))
        case "chunks" if attention.prefill:
            return chunks_s(attention.prefill, rows)
        case "prefill" | "decode" | "mixed" if getattr(attention, family):
            return attention(attention_work(rows))
    return None


def _pack_panels(costs: Costs, profile: Profile) -> _Panels:
    panels: _Panels = defaultdict(dict)
    if costs.pack is None or profile.pack_rows is None:
        return panels
    for operator, rows in profile.pack_rows.by_operator.items():
        if operator == "collectives":
            for (kind, gpus), each in rows.groupby(["kind", "gpus"]):
                title = str(kind).replace("_", " ").capitalize()
                panels[title][f"{gpus} GPUs"] = _Times(each.time_s, predicted_s(costs.pack, operator, each))
        else:
            times_s = predicted_s(costs.pack, operator, with_projections(costs.pack, operator, rows))
            panels[f"Any model: {OPERATORS[operator].title}"]["rows"] = _Times(rows.time_s, times_s)
    return panels
