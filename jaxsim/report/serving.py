"""What `jaxsim simulate` prints."""

from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Table

from jaxsim.serving import Deployment, Failure, Result

HEADING = "{model} ({quantization}, KV {kv_cache_dtype}) on {gpu}, TP {tensor_parallel_size}, by its {costs}"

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
_REMEDIES = {
    Failure.EMPTY: "a prompt or an output of no tokens",
    Failure.TOO_LONG: "prompt and output exceed --max-model-len",
    Failure.EXCEEDS_KV: "prompt and output exceed the whole KV cache; give it more memory",
}


def identity(deployment: Deployment) -> dict[str, Any]:
    """What runs where, and whether its costs come from a profile of the model, a pack or both."""
    model, shard = deployment.model, deployment.shard
    sources = ["profile"] * any(shard.kernels.families.values()) + ["pack"] * bool(shard.unmeasured)
    return {
        "model": model.name,
        "gpu": deployment.hardware.gpu.name,
        "quantization": model.expert_precision if model.experts else model.precision,
        "kv_cache_dtype": model.kv_precision,
        "tensor_parallel_size": deployment.parallelism.tensor,
        "costs": " and ".join(sources),
    }


def serving_summary(
    deployment: Deployment, result: Result, elasticity: dict[str, dict[str, float]] | None = None
) -> dict[str, Any]:
    """The statistics, settings and caveats of a run, ready for JSON."""
    scheduler = deployment.scheduler
    return {
        **identity(deployment),
        "max_num_seqs": int(scheduler.max_num_seqs),
        "max_num_batched_tokens": int(scheduler.max_num_batched_tokens),
        "max_model_len": int(scheduler.max_model_len),
        "num_gpu_blocks": int(scheduler.num_gpu_blocks),
        "request_goodput": None,
        **{name: value.item() for name, value in jax.device_get(result.summary).items()},
        "failures": result.failures(),
        "notes": deployment.notes(result),
        **({} if elasticity is None else {"elasticity": elasticity}),
    }


def print_serving(summary: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(HEADING.format(**summary))
    console.print(
        "Up to {max_num_seqs:,} sequences and {max_num_batched_tokens:,} tokens "
        "a step, {num_gpu_blocks:,} KV blocks\n"
        "{completed:,} requests completed and {failed:,} failed in {duration:,.1f} s: "
        "{request_throughput:,.2f} requests/s, {output_throughput:,.0f} output tokens/s".format(**summary)
    )
    for cause, remedy in _REMEDIES.items():
        if count := summary["failures"].get(cause.reason):
            console.print(f"  {count:,} failed as {cause.reason}: {remedy}")
    if summary["request_goodput"] is not None:
        console.print("Goodput {request_goodput:,.2f} requests/s; {slo_attainment:.1%} met the SLO".format(**summary))
    console.print(
        "Prefix hit rate {prefix_cache_hit_rate:.1%}, peak KV use {peak_kv_cache_usage:.1%}, "
        "{preemptions:,} preemptions".format(**summary)
    )
    latencies_ms = {
        label: {statistic: summary[f"{statistic}_{name}_ms"] for statistic in _STATISTICS}
        for name, label in _LATENCIES.items()
    }
    console.print(number_table("ms", latencies_ms, ",.2f"))
    if elasticity := summary.get("elasticity"):
        console.print("Elasticities: % change for 1% more arrival rate, or 1% more of a cost, speed or link figure")
        columns = {label: elasticity[name] for name, label in _ELASTIC.items() if name in elasticity}
        rows = {name: {label: each[name] for label, each in columns.items()} for name in elasticity["mean_ttft_ms"]}
        console.print(number_table("", rows, "+z.2f", padding=0))
    for note in summary["notes"]:
        console.print(f"Note: {note}")


def number_table(corner: str, rows: dict[str, dict[str, float]], number_format: str, padding: int = 1) -> Table:
    table = Table(corner, box=box.SIMPLE_HEAD, padding=(0, padding), collapse_padding=True)
    for heading in next(iter(rows.values())):
        table.add_column(heading, justify="right", overflow="fold")
    for label, row in rows.items():
        table.add_row(label, *(format(value, number_format) for value in row.values()))
    return table
