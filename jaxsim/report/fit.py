"""The report of `jaxsim fit`."""

import dataclasses
from typing import Any, NamedTuple

from jaxsim.costs import Costs, KernelCosts
from jaxsim.costs.pack import OPERATORS, GpuPack
from jaxsim.fit.holdout import LEAST_SIZES
from jaxsim.fit.kernels.gate import MOST_PERCENT, DegreeGate, Gate
from jaxsim.fit.kernels.operators import STRAIGHT_FROM_CONTEXT
from jaxsim.fit.profiles.base import Profile
from jaxsim.fit.profiles.layer import layer_sizes
from jaxsim.report.document import Block, Plot, Report, Table
from jaxsim.report.fit_plots import plot_fit, plot_prefill


class _ErrorRow(NamedTuple):
    label: str
    family: str | None = None  # The key of `KernelCosts.families`, if the error's absence needs explaining.


_ERROR_ROWS = {
    "prefill": _ErrorRow("Prefill attention", family="prefill attention"),
    "decode": _ErrorRow("Decode attention", family="decode attention"),
    "long_decode": _ErrorRow(f"  contexts from {STRAIGHT_FROM_CONTEXT}"),
    "mixed": _ErrorRow("Mixed attention", family="mixed attention"),
    "all_attention": _ErrorRow("All of the above"),
    "skew": _ErrorRow("Unequal contexts"),
    "chunks": _ErrorRow("Several prefills"),
    "dense": _ErrorRow("Dense layers", family="dense layers"),
    "head": _ErrorRow("Output head", family="head"),
    "moe": _ErrorRow("MoE", family="MoE"),
}
_CHECKS = {None: "-", True: "yes", False: "no"}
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


def fit_report(costs: Costs, gate: Gate, profile: Profile) -> Report:
    """Report a fit: its held-out errors, the profile gate, and plots of the fit beside the measurements.

    Args:
        costs: From `fit_costs`.
        gate: The gate that was given to `fit_costs`.
        profile: The profile that was given to `fit_costs`.

    Returns:
        The report that `jaxsim fit` prints. Its `summary` is what `--json` prints, without `output`.
    """
    blocks = [block for degree in costs.by_degree for block in _degree_blocks(costs, degree)]
    if costs.pack is not None:
        blocks.append(_pack_block(costs.pack))
    if gate.by_degree:
        blocks += _gate_blocks(gate)
    blocks += [f"Left out {rows:,} of the rows of {reason}." for reason, rows in costs.provenance.unusable_rows.items()]
    blocks += costs.provenance.notes
    caption = "These rows were fitted; the tables give the errors on rows that were held out."
    if any(rows.with_launch.any() for families in profile.by_degree.values() for rows in families.values()):
        caption += " Rows timed with CUDA events include the launch overhead that the fit may take off."
    if costs.by_degree or costs.pack is not None:
        blocks.append(Plot("Predicted against measured", lambda: plot_fit(costs, profile), caption))
    if any(kernels.attention.prefill for kernels in costs.by_degree.values()):
        blocks.append(Plot("Prefill attention", lambda: plot_prefill(costs, profile), "Lines are the fit."))
    title = f"Costs of {'any model' if costs.model is None else costs.model.name} on {costs.gpu.name}"
    return Report(title, blocks, fit_summary(costs, gate))


def _gate_summary(gate: DegreeGate) -> dict[str, Any]:
    return {
        "verdict": gate.verdict,
        **{name: value for name, value in vars(gate).items() if name != "errors"},
        "held_out": None if gate.held_out is None else dataclasses.asdict(gate.held_out),
    }


def _from_pack(costs: Costs, kernels: KernelCosts) -> list[str]:
    """The families of operators that the model has and the profile did not measure."""
    has_experts = costs.model is not None and layer_sizes(costs.model).experts > 0
    return [
        name for name, is_measured in kernels.families.items() if not is_measured and (name != "MoE" or has_experts)
    ]


def _percents(*percents: float | None) -> list[str]:
    return ["" if percent is None else f"{percent:.1f}%" for percent in percents]


def _degree_blocks(costs: Costs, degree: int) -> list[Block]:
    kernels, rows = costs.by_degree[degree], []
    has_derived_moe = kernels.moe is not None and kernels.moe.shards > 1
    for name, (label, family) in _ERROR_ROWS.items():
        if error := costs.held_out[degree].get(name):
            percents = _percents(error.mean_percent, error.p90_percent, error.worst_percent)
            rows.append([label, f"{error.rows:,}", *percents])
        elif family and kernels.families[family] and not (name == "moe" and has_derived_moe):
            rows.append([label, "too few"])
    blocks: list[Block] = [Table(["Held-out error", "Rows", "Mean", "p90", "Worst"], rows, f"TP {degree}")]
    measured = kernels.measured
    ranges = {
        "tokens of context": measured.context,
        "tokens a step": measured.step_tokens,
        "sequences": measured.sequences,
    }
    if reached := [f"{size:,} {unit}" for unit, size in ranges.items() if size]:
        blocks.append(f"Measured up to {', '.join(reached)}.")
    if missing := _from_pack(costs, kernels):
        blocks.append(f"From the pack: {', '.join(missing)}.")
    return blocks


def _pack_block(pack: GpuPack) -> Block:
    rows = []
    for name, error in pack.record.held_out.items():
        title = OPERATORS[name].title if name in OPERATORS else name
        rows.append([title, f"{error.rows:,}", *_percents(error.median_percent, error.p90_percent)])
    if not rows:
        return "The pack's rows have too few shapes or sizes to hold any out."
    return Table(["Held-out error", "Rows", "Median", "p90"], rows, f"Any model on {pack.spec.name}")


def _gate_blocks(gate: Gate) -> list[Block]:
    headings = "TP", "Contexts", "Grid MAPE", "Held-out MAPE", "Worst", "Rises in q, KV", "At least 0", "Verdict"
    rows = []
    for degree, each in gate.by_degree.items():
        errors = (each.held_out.mean_percent, each.held_out.worst_percent) if each.held_out else (None, None)
        rises = f"{_CHECKS[each.monotone_in_q]}, {_CHECKS[each.monotone_in_kv]}"
        checks = rises, _CHECKS[each.non_negative], each.verdict.removesuffix(" contexts")
        rows.append([str(degree), str(each.contexts), *_percents(each.grid_percent, *errors), *checks])
    blocks: list[Block] = [
        Table(headings, rows, "Profile gate: one request's prefill"),
        f"Gate: {_VERDICTS[gate.verdict]} Grid MAPE is on the rows that were fitted.",
    ]
    if any(each.held_out is None for each in gate.by_degree.values()):
        blocks.append(
            f"To tell, a degree needs {LEAST_SIZES} contexts, and {LEAST_SIZES} chunk sizes over cached tokens."
        )
    if folds := [each.folds for each in gate.by_degree.values() if 0 < each.folds < each.contexts]:
        blocks.append(
            f"There are too many contexts to leave each out alone, so they were left out in {folds[0]} groups."
        )
    return blocks
