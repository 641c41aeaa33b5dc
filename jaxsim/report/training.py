"""What `jaxsim train` prints."""

from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Table

from jaxsim.report.serving import number_table
from jaxsim.specs.units import GIB
from jaxsim.topology import FABRICS
from jaxsim.training import RECOMPUTE, Ranking

_COLUMNS = {
    "TP": "{tp}/{tp_hb}",
    "CP": "{cp}/{cp_hb}",
    "PP": "{pp}/{pp_hb}",
    "DP": "{dp}/{dp_hb}",
    "EP": "{ep}",
    "v": "{interleave}",
    "b": "{micro_batch_size}",
    "ZeRO": "{zero_stage}",
    "SP": "{sequence_parallel:d}",
    "redo": "{recompute:.4}",
    "s": "{iteration_s:,.3f}",
    "MFU": "{mfu:.1%}",
    "GiB": "{memory_gib:.1f}",
}


def training_summary(ranking: Ranking) -> dict[str, Any]:
    """Ready for JSON. The best layout's entries are repeated at the top."""
    job = ranking.job
    layouts = [_entry(ranking, place) for place in range(len(ranking.layouts.tp))]
    return {
        "model": job.model.name,
        "gpu": job.hardware.gpu.name,
        "gpus": job.gpus,
        "fabric": FABRICS[int(job.fabric.kind)],
        "hb_domain_size": int(job.fabric.hb_domain_size),
        **vars(job.recipe),
        "valid_layouts": ranking.valid,
        "fitting_layouts": ranking.fitting,
        **layouts[0],
        "layouts": layouts,
        "notes": ranking.notes(),
    }


def _entry(ranking: Ranking, place: int) -> dict[str, Any]:
    layout, result = jax.tree.map(lambda column: column[place].item(), (ranking.layouts, ranking.iterations))
    return {
        **layout._asdict(),
        "recompute": RECOMPUTE[layout.recompute],
        "sequence_parallel": bool(layout.sequence_parallel),
        "iteration_s": result.time_s,
        "tokens_per_s": ranking.job.tokens / result.time_s,
        "mfu": result.mfu,
        "hfu": result.hfu,
        "memory_gib": result.memory_bytes / GIB,
        "breakdown_s": result.breakdown_s._asdict(),
        "memory_breakdown_gib": {name: size / GIB for name, size in result.memory._asdict().items()},
    }


def print_training(summary: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(
        "{model} ({precision}, {attention} attention) on {gpus:,} {gpu}, {fabric}, HB domains of {hb_domain_size:,}\n"
        "{global_batch_size:,} sequences of {seq_length:,} tokens in {iteration_s:,.3f} s: "
        "{tokens_per_s:,.0f} tokens/s, MFU {mfu:.1%}, HFU {hfu:.1%}\n"
        "Valid layouts: {valid_layouts:,}, of which {fitting_layouts:,} fit in memory".format(**summary)
    )
    table = Table(*_COLUMNS, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False, padding=0)
    for column in table.columns:
        column.justify, column.overflow = "right", "fold"
    for entry in summary["layouts"]:
        table.add_row(*(cell.format(**entry) for cell in _COLUMNS.values()))
    console.print("", table)
    console.print("After a slash: members in one HB domain. v: interleaving. b: micro-batch.")
    times_s = summary["breakdown_s"].items()
    rows = {name: {"s": time_s, "%": 100 * time_s / summary["iteration_s"]} for name, time_s in times_s if time_s}
    console.print(number_table("The first", rows, ",.3f"))
    sizes = ", ".join(f"{name} {gib:.1f}" for name, gib in summary["memory_breakdown_gib"].items())
    console.print(f"Memory, GiB: {sizes}")
    for note in summary["notes"]:
        console.print(f"Note: {note}")
