"""What `jaxsim fit` prints."""

import dataclasses
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxsim.costs import Costs, KernelCosts
from jaxsim.costs.pack import OPERATORS, GpuPack
from jaxsim.fit.gate import MOST_PERCENT, DegreeGate, Gate
from jaxsim.fit.holdout import LEAST_SIZES
from jaxsim.fit.operators import STRAIGHT_FROM_CONTEXT

# Each error's label, and the family that it is of if its absence needs explaining.
_ROWS = {
    "prefill": ("Prefill attention", "prefill attention"),
    "decode": ("Decode attention", "decode attention"),
    "long_decode": (f"  contexts from {STRAIGHT_FROM_CONTEXT}", None),
    "mixed": ("Mixed attention", "mixed attention"),
    "all_attention": ("All of the above", None),
    "skew": ("Unequal contexts", None),
    "chunks": ("Several prefills", None),
    "dense": ("Dense layers", "dense layers"),
    "head": ("Output head", "head"),
    "moe": ("MoE", "MoE"),
}
_VERDICTS = {
    "pass": f"pass. Held-out MAPE is at most {MOST_PERCENT:g}% at every TP degree.",
    "fail": f"fail. A pass needs a held-out MAPE of at most {MOST_PERCENT:g}% at every TP degree.",
    "too few contexts": "too few contexts to tell.",
}


def fit_summary(costs: Costs, gate: Gate) -> dict[str, Any]:
    """Everything but the weights, ready for JSON. Errors and ranges are keyed by tensor-parallel size."""
    by_degree = {degree: _gate_summary(each) for degree, each in gate.by_degree.items()}
    pack_errors = {} if costs.pack is None else costs.pack.record.held_out
    return {
        "model": None if costs.model is None else costs.model.name,
        "gpu": costs.gpu.name,
        "gate": {"verdict": gate.verdict, "by_degree": by_degree} if by_degree else None,
        "held_out": {
            degree: {name: dataclasses.asdict(error) for name, error in errors.items()}
            for degree, errors in costs.held_out.items()
        },
        "pack_held_out": {name: error._asdict() for name, error in pack_errors.items()},
        "measured": {degree: dataclasses.asdict(kernels.measured) for degree, kernels in costs.by_degree.items()},
        "from_pack": {degree: _from_pack(costs, kernels) for degree, kernels in costs.by_degree.items()},
        **dataclasses.asdict(costs.provenance),
    }


def print_fit(costs: Costs, gate: Gate) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    for degree in costs.by_degree:
        _print_degree(console, costs, degree)
    if costs.pack is not None:
        _print_pack(console, costs.pack)
    if gate.by_degree:
        _print_gate(console, gate)
    for reason, rows in costs.provenance.unusable_rows.items():
        console.print(f"Left out {rows:,} of the rows of {reason}.")
    for note in costs.provenance.notes:
        console.print(note)


def _gate_summary(gate: DegreeGate) -> dict[str, Any]:
    return {
        "verdict": gate.verdict,
        **{name: value for name, value in vars(gate).items() if name != "errors"},
        "held_out": None if gate.held_out is None else dataclasses.asdict(gate.held_out),
    }


def _from_pack(costs: Costs, kernels: KernelCosts) -> list[str]:
    has_experts = costs.model is not None and costs.model.experts > 0
    return [
        name for name, is_measured in kernels.families.items() if not is_measured and (name != "MoE" or has_experts)
    ]


def _table(title: str, first: str, *numeric: str) -> Table:
    table = Table(first, title=title, box=box.SIMPLE_HEAD)
    for heading in numeric:
        table.add_column(heading, justify="right")
    return table


def _percents(*percents: float | None) -> list[str]:
    return ["" if percent is None else f"{percent:.1f}%" for percent in percents]


def _print_degree(console: Console, costs: Costs, degree: int) -> None:
    kernels, model = costs.by_degree[degree], "" if costs.model is None else costs.model.name
    table = _table(f"{model} on {costs.gpu.name}, TP {degree}", "Held-out error", "Rows", "Mean", "p90", "Worst")
    for name, (label, family) in _ROWS.items():
        if error := costs.held_out[degree].get(name):
            table.add_row(
                label, f"{error.rows:,}", *_percents(error.mean_percent, error.p90_percent, error.worst_percent)
            )
        elif family and kernels.families[family] and not (name == "moe" and kernels.moe and kernels.moe.shards > 1):
            table.add_row(label, "too few")
    console.print(table)
    measured = kernels.measured
    ranges = {
        "tokens of context": measured.context,
        "tokens a step": measured.step_tokens,
        "sequences": measured.sequences,
    }
    if reached := [f"{size:,} {unit}" for unit, size in ranges.items() if size]:
        console.print(f"Measured up to {', '.join(reached)}.")
    if missing := _from_pack(costs, kernels):
        console.print(f"From the pack: {', '.join(missing)}.")
    console.print()


def _print_pack(console: Console, pack: GpuPack) -> None:
    table = _table(f"Any model on {pack.spec.name}", "Held-out error", "Rows", "Median", "p90")
    for name, (rows, *percents) in pack.record.held_out.items():
        table.add_row(OPERATORS[name].title if name in OPERATORS else name, f"{rows:,}", *_percents(*percents))
    console.print(table if table.rows else "The pack's rows have too few shapes or sizes to hold any out.")


def _print_gate(console: Console, gate: Gate) -> None:
    headings = "Contexts", "Grid MAPE", "Held-out MAPE", "Worst", "Rises in q, KV", "At least 0", "Verdict"
    table = _table("Profile gate: one request's prefill", "TP", *headings)
    for degree, each in gate.by_degree.items():
        errors = (each.held_out.mean_percent, each.held_out.worst_percent) if each.held_out else (None, None)
        in_q, in_kv, non_negative = (
            {None: "-", True: "yes", False: "no"}[check]
            for check in (each.monotone_in_q, each.monotone_in_kv, each.non_negative)
        )
        checks = f"{in_q}, {in_kv}", non_negative, each.verdict.removesuffix(" contexts")
        table.add_row(str(degree), str(each.contexts), *_percents(each.grid_percent, *errors), *checks)
    console.print(table)
    console.print(f"Gate: {_VERDICTS[gate.verdict]} Grid MAPE is on the rows that were fitted.")
    if any(each.held_out is None for each in gate.by_degree.values()):
        console.print(
            f"To tell, a degree needs {LEAST_SIZES} contexts, and {LEAST_SIZES} chunk sizes over cached tokens."
        )
    if folds := [each.folds for each in gate.by_degree.values() if 0 < each.folds < each.contexts]:
        console.print(
            f"There are too many contexts to leave each out alone, so they were left out in {folds[0]} groups."
        )
    console.print()
