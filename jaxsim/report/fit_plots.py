"""A cost file beside the measurements that it was fitted to."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsim.costs import Costs, KernelCosts, Provenance
from jaxsim.costs.pack import OPERATORS
from jaxsim.fit.measurements import Family, Profile
from jaxsim.fit.operators import attention_work, chunks_s, columns
from jaxsim.fit.pack import read_rows
from jaxsim.fit.pack.projections import with_projections
from jaxsim.fit.pack.rows import predicted_s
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

Pairs = dict[str, dict[str, tuple[Any, Any]]]  # By panel and group: measured and predicted seconds.


def plot_fit(costs: Costs, profile: Profile) -> "Figure":
    """Each operator's predicted against its measured times, on the rows that were fitted."""
    pairs = _of_model(costs, profile) | _of_pack(costs, profile)
    figure, panels = charts.panels(len(pairs), columns=3, height=3.3, width=3.4 * min(len(pairs), 3))
    for axes, (title, groups) in zip(panels, pairs.items(), strict=True):
        charts.parity(axes, {label: tuple(1e3 * np.asarray(pair)) for label, pair in groups.items()}, "ms")
        axes.set_title(title)
    return figure


def plot_prefill(costs: Costs, profile: Profile) -> "Figure":
    """One request's prefill attention by chunk size, at a few contexts: measured points and fitted lines."""
    fitted = {degree: each.attention.prefill for degree, each in costs.by_degree.items() if each.attention.prefill}
    figure, panels = charts.panels(len(fitted), columns=2, height=3.4, width=5 * min(len(fitted), 2))
    for axes, (degree, prefill) in zip(panels, fitted.items(), strict=True):
        rows = profile.by_degree[degree]["prefill"]
        contexts = np.unique(rows.cached)
        shown = np.unique(np.quantile(contexts, np.linspace(0, 1, _CONTEXTS_SHOWN), method="nearest"))
        tokens = np.geomspace(rows.tokens.min(), rows.tokens.max(), 100)
        for cached, color in zip(shown, charts.COLORS, strict=False):
            size, time_s = columns(rows[rows.cached == cached], "tokens", "time_s")
            charts.points(axes, size, 1e3 * time_s, color=color, markersize=4)
            axes.plot(tokens, 1e3 * prefill(tokens, 0 * tokens + cached), color=color, lw=1, label=f"{cached:,.0f}")
        axes.set(title=f"TP {degree}", xscale="log", yscale="log", xlabel="tokens in the chunk", ylabel="ms a layer")
        charts.legend(axes, title="cached")
    return figure


def _of_model(costs: Costs, profile: Profile) -> Pairs:
    pairs: Pairs = defaultdict(dict)
    for family, title in _TITLES.items():
        for degree, kernels in costs.by_degree.items():
            rows = profile.by_degree[degree].get(family)
            if rows is not None and (times_s := _predicted_s(kernels, family, rows)) is not None:
                pairs[title][f"TP {degree}"] = rows.time_s, times_s
    return pairs


def _predicted_s(kernels: KernelCosts, family: Family, rows: pd.DataFrame) -> Any:
    """None if the family was not fitted."""
    attention = kernels.attention
    match family:
        case "layer" | "head":
            curve = getattr(kernels, family)
            return curve and curve(*columns(rows, "size"))
        case "moe":
            is_own = kernels.moe is not None and kernels.moe.shards == 1
            return kernels.moe(*columns(rows, "assignments", "experts")) if kernels.moe and is_own else None
        case "chunks":
            return attention.prefill and chunks_s(attention.prefill, rows)
        case _:
            return getattr(attention, family) and attention(attention_work(rows))


def _of_pack(costs: Costs, profile: Profile) -> Pairs:
    pack, pairs = costs.pack, Pairs()
    if pack is None:
        return pairs
    inside = {file: rows[rows.nodes == 1] for file, rows in profile.collectives.items() if (rows.nodes == 1).any()}
    for part, rows in read_rows(profile.shape_files, costs.gpu, Provenance([], {}, {}, []), inside).items():
        if part != "collectives":
            rows = with_projections(pack, part, rows)
            pairs[f"Any model: {OPERATORS[part].title}"] = {"rows": (rows.time_s, predicted_s(pack, part, rows))}
            continue
        for (kind, gpus), each in rows.groupby(["kind", "gpus"]):
            times_s = pack.collective_s(str(kind), each["bytes"].to_numpy(), each.gpus.iloc[0])
            pairs.setdefault(str(kind).replace("_", " ").capitalize(), {})[f"{gpus} GPUs"] = each.time_s, times_s
    return pairs
