"""What `jaxsim simulate` reports."""

import math
from typing import Any

import jax

from jaxsim.report.deployment import heading, limits_line, price_notes, settings
from jaxsim.report.document import Block, Headline, Plot, Report, Table, number_table
from jaxsim.report.latency_plots import plot_elasticities, plot_latencies, plot_phases
from jaxsim.report.load_plots import plot_replicas, plot_timeline
from jaxsim.serving import Deployment, Disaggregated, Failure, Result, Slo, expected_error

_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "E2E"}
_STATISTICS = ("mean", "median", "p90", "p95", "p99")
_ELASTIC = {
    **{
        f"{statistic}_{name}_ms": f"{statistic}\n{label}"
        for name, label in _LATENCIES.items()
        for statistic in ("mean", "p99")
    },
    "output_throughput": "out\ntok/s",
    "request_goodput": "good\nput",
}
_HEADLINE = {
    "p99 TTFT": ("p99_ttft_ms", "{:,.0f} ms"),
    "p99 TPOT": ("p99_tpot_ms", "{:,.1f} ms"),
    "Output tokens/s": ("output_throughput", "{:,.0f}"),
    "Met the SLO": ("slo_attainment", "{:.1%}"),
    "A million tokens": ("usd_per_million_tokens", "${:,.3f}"),
    "Failed requests": ("failed", "{:,}"),
}
_BY_GROUP = {
    "pool": ("pool", ""),
    "replica": ("rank", ","),
    "replicas": ("ranks", ","),
    "requests": ("requests", ","),
    "output_tokens": ("out tokens", ","),
    "mean_ttft_ms": ("TTFT ms", ",.1f"),
    "mean_tpot_ms": ("TPOT ms", ",.2f"),
    "busy": ("busy", ".0%"),
    "peak_kv_cache_usage": ("peak KV", ".0%"),
}
_MOST_PRINTED_ROWS = 16
_REMEDIES = {
    Failure.EMPTY: "a prompt or an output of no tokens",
    Failure.TOO_LONG: "prompt and output exceed --max-model-len",
    Failure.EXCEEDS_KV: "prompt and output exceed the whole KV cache; give it more memory",
}


def serving_report(
    deployment: Deployment | Disaggregated,
    result: Result,
    elasticity: dict[str, dict[str, float]] | None = None,
    slo: Slo | None = None,
) -> Report:
    """The statistics, settings and caveats of a run. The plots mark the limits of an `slo`."""
    summary, pools = serving_summary(deployment, result, elasticity), deployment.pools
    if isinstance(deployment, Disaggregated):
        title = f"{summary['model']}, disaggregated"
        named = zip(("Prefill", "Decode"), pools, strict=True)
        lines = [line for name, pool in named for line in (f"{name}: {heading(pool)}", f"  {limits_line(pool)}")]
    else:
        title, lines = heading(deployment), [limits_line(deployment)]
    latencies_ms = {
        label: {statistic: summary[f"{statistic}_{name}_ms"] for statistic in _STATISTICS}
        for name, label in _LATENCIES.items()
    }
    blocks: list[Block] = [_headline(summary), *lines, *_totals(summary), number_table("ms", latencies_ms, ",.2f")]
    blocks += expected_error(deployment, result).sentences()
    for name in ("pools", "replicas") if result.is_cluster else ():
        if len(summary[name]) > 1 or len(summary["replicas"]) > _MOST_PRINTED_ROWS:
            blocks.append(_group_table(summary[name], f"By {name[:-1]}"))
    if summary["completed"]:
        blocks += _plots(result, slo)
    if elasticity:
        columns = {label: elasticity[name] for name, label in _ELASTIC.items() if name in elasticity}
        rows = {name: {label: each[name] for label, each in columns.items()} for name in elasticity["mean_ttft_ms"]}
        caption = "Elasticities: % change for 1% more arrival rate, or 1% more of a cost, speed or link figure"
        blocks.append(number_table("", rows, "+z.2f", caption))
        blocks.append(Plot("Sensitivities", lambda: plot_elasticities(elasticity)))
    return Report(title, [*blocks, *(f"Note: {note}" for note in summary["notes"])], summary)


def serving_summary(
    deployment: Deployment | Disaggregated, result: Result, elasticity: dict[str, dict[str, float]] | None = None
) -> dict[str, Any]:
    """Ready for JSON. The plain settings of a disaggregated deployment are its decode pool's."""
    *prefill, last = deployment.pools
    tables = {"pools": result.pools, "replicas": result.replicas}
    values = {name: value.item() for name, value in jax.device_get(result.summary).items()}
    return {
        **settings(last),
        **{f"prefill_{name}": value for pool in prefill for name, value in settings(pool).items()},
        "request_goodput": None,
        **{name: None if math.isinf(value) else value for name, value in values.items()},
        "failures": result.failures(),
        **({name: table().to_dict("records") for name, table in tables.items()} if result.is_cluster else {}),
        "expected_error": expected_error(deployment, result).to_json(),
        "notes": [*deployment.notes(result), *price_notes(deployment)],
        **({} if elasticity is None else {"elasticity": elasticity}),
    }


def _headline(summary: dict[str, Any]) -> Headline:
    shown = {label: (summary.get(key), text) for label, (key, text) in _HEADLINE.items()}
    return Headline({label: text.format(value) for label, (value, text) in shown.items() if value is not None})


def _plots(result: Result, slo: Slo | None) -> list[Block]:
    handover = " The handover is the KV's transfer and the wait for the decode pool." * (len(result.ranks) > 1)
    plots: list[Block] = [
        Plot("Latency distributions", lambda: plot_latencies(result, slo)),
        Plot("Where requests spend their time", lambda: plot_phases(result), f"The mean over each group.{handover}"),
        Plot(
            "Queue and KV use over time",
            lambda: plot_timeline(result),
            "Requests are averaged over each interval, and a preempted one counts as running. KV use is that of a "
            "request's replica, at its first and its last token. TTFT is by the time of arrival.",
        ),
    ]
    return plots + [Plot("Load by replica", lambda: plot_replicas(result))] * result.is_cluster


def _group_table(groups: list[dict[str, Any]], title: str) -> Table:
    columns = {name: column for name, column in _BY_GROUP.items() if name in groups[0]}
    rows = [[format(group[name], style) for name, (_, style) in columns.items()] for group in groups]
    return Table([label for label, _ in columns.values()], rows, title, page_only=len(rows) > _MOST_PRINTED_ROWS)


def _totals(summary: dict[str, Any]) -> list[str]:
    lines = [
        "{completed:,} requests completed and {failed:,} failed in {duration:,.1f} s: "
        "{request_throughput:,.2f} requests/s, {output_throughput:,.0f} output tokens/s"
    ]
    for cause, remedy in _REMEDIES.items():
        if count := summary["failures"].get(cause.reason):
            lines.append(f"  {count:,} failed as {cause.reason}: {remedy}")
    if summary["request_goodput"] is not None:
        lines.append("Goodput {request_goodput:,.2f} requests/s; {slo_attainment:.1%} met the SLO")
    lines.append(
        "Prefix hit rate {prefix_cache_hit_rate:.1%}, peak KV use {peak_kv_cache_usage:.1%}, "
        "{preemptions:,} preemptions"
    )
    lines.append(
        ("{gpus:,} GPUs" if summary["gpus"] > 1 else "1 GPU") + " and a share of a {fabric} network with HB domains of "
        "{hb_domain_size:,g}: ${usd_per_hour:,.2f} an hour (network ${network_usd_per_hour:,.2f}), {power_w:,.0f} W"
    )
    if summary["usd_per_million_tokens"] is not None:
        lines.append(
            "{output_throughput_per_gpu:,.0f} output tokens/s per GPU; a million take "
            "${usd_per_million_tokens:,.3f} and {joules_per_million_tokens:,.0f} J"
        )
    return [line.format(**summary) for line in lines]
