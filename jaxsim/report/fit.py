"""What `jaxsim fit` prints."""

import dataclasses
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxsim.costs import Costs
from jaxsim.fit.operators import STRAIGHT_FROM_CONTEXT

_ROWS = {
    "prefill": "Prefill attention",
    "decode": "Decode attention",
    "long_decode": f"  contexts from {STRAIGHT_FROM_CONTEXT}",
    "mixed": "Mixed attention",
    "all_attention": "All of the above",
    "skew": "Unequal contexts",
    "dense": "Dense layers",
    "head": "Output head",
    "moe": "MoE",
}


def fit_summary(costs: Costs) -> dict[str, Any]:
    """Everything but the weights, ready for JSON. Errors and ranges are keyed by tensor-parallel size."""
    return {
        "model": costs.model.name,
        "gpu": costs.gpu.name,
        "held_out": {
            degree: {name: dataclasses.asdict(error) for name, error in errors.items()}
            for degree, errors in costs.held_out.items()
        },
        "measured": {degree: dataclasses.asdict(kernels.measured) for degree, kernels in costs.by_degree.items()},
        **dataclasses.asdict(costs.provenance),
    }


def print_fit(costs: Costs) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    for degree, kernels in costs.by_degree.items():
        table = Table(title=f"{costs.model.name} on {costs.gpu.name}, TP {degree}", box=box.SIMPLE_HEAD)
        table.add_column("Held-out error")
        for heading in ("Rows", "Mean", "p90", "Worst"):
            table.add_column(heading, justify="right")
        for name, label in _ROWS.items():
            if error := costs.held_out[degree].get(name):
                percents = (error.mean_percent, error.p90_percent, error.worst_percent)
                table.add_row(label, f"{error.rows:,}", *(f"{percent:.1f}%" for percent in percents))
            elif name != "moe" or (kernels.moe is not None and kernels.moe.shards == 1):
                table.add_row(label, "too few")
        console.print(table)
        measured = kernels.measured
        console.print(
            f"Measured up to {measured.context:,} tokens of context, {measured.step_tokens:,} tokens a step "
            f"and {measured.sequences:,} sequences.\n"
        )
    for reason, rows in costs.provenance.unusable_rows.items():
        console.print(f"Left out {rows:,} of the rows of {reason}.")
    for note in costs.provenance.notes:
        console.print(note)
