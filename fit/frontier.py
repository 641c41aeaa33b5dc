"""Reading the CSV files of Frontier and of Vidur, whose format it extends. Each has a median time for each operator."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance, expected_active_experts
from jaxsim.errors import InputError
from jaxsim.fit.frontier_attention import read_attention
from jaxsim.fit.measurements import Reading
from jaxsim.fit.pack.usable import TOO_FAST
from jaxsim.fit.peak import Peak
from jaxsim.fit.table import S_PER_MS, Table, read_csv
from jaxsim.specs import ModelShape

_MEDIAN = re.compile(r"time_stats\.(\w+)\.median")
_DEGREE = "num_tensor_parallel_workers"
# Columns that repeat a dimension of the model. Not `vocab_size`, which Vidur pads.
_DIMENSIONS = {
    **dict.fromkeys(("n_embd", "hidden_dim"), "hidden_size"),
    **dict.fromkeys(("n_head", "n_q_head"), "heads"),
    **dict.fromkeys(("n_expanded_embd", "expert_hidden_dim"), "intermediate_size"),
    "n_kv_head": "kv_heads",
    "head_dim": "head_dim",
    "num_experts": "experts",
    "router_topk": "experts_per_token",
}
# With vLLM's names for those that are one matrix.
_ATTENTION_BLOCK = {"attn_pre_proj": "qkv_proj", "attn_rope": "", "attn_post_proj": "o_proj"}
_MLP = {"mlp_up_proj": "gate_up_proj", "mlp_act": "", "mlp_down_proj": "down_proj"}
_EVENTS = ["CUDA_EVENT", "DEVICE_EVENT"]
_ROUTING = ["moe_gating_linear", "moe_gating_routing_topk", "moe_shuffling"]


def is_frontier(columns: Sequence[str]) -> bool:
    return any(map(_MEDIAN.fullmatch, columns))


def open_frontier(path: Path, provenance: Provenance) -> Table:
    """The file, with each operator's median in seconds under the operator's name."""
    table = Table(path, read_csv(path), provenance)
    medians = {str(column): named[1] for column in table.rows if (named := _MEDIAN.fullmatch(str(column)))}
    table.parse(numbers=list(medians))
    settings = table.rows.loc[:, ~table.rows.columns.str.startswith("time_stats.")]
    table.rows = settings.assign(**{name: table.rows[column] * S_PER_MS for column, name in medians.items()})
    return table


def is_collective(table: Table) -> bool:
    return "collective" in table.rows


def read_collective(table: Table) -> Table:
    """With the columns of `Profile.collectives`."""
    table.parse(labels=["collective"], sizes=["num_workers", "devices_per_node", "size"])
    table.require("collective", table.rows.collective.isin(table.rows.columns), "the operator that the file timed")
    table.require("devices_per_node", table.rows.devices_per_node > 0, "at least 1")
    rows = table.rows
    time_s = np.array([rows.at[line, kind] for line, kind in rows.collective.items()])
    table.rows = rows.assign(
        kind=rows.collective,
        gpus=rows.num_workers,
        nodes=-(-rows.num_workers // rows.devices_per_node),
        bytes=rows["size"],
        time_s=time_s,
    )
    table.drop_untimed("time_s")
    return table


def profiled_model(model: ModelShape, tables: Sequence[Table]) -> ModelShape:
    """`model` with the weights that the files timed. Their dimensions must be its own."""
    precisions = set()
    for table in tables:
        columns = [column for column in _DIMENSIONS if column in table.rows]
        table.parse(numbers=columns)
        for column in columns:
            size, cells = getattr(model, _DIMENSIONS[column]), table.rows[column]
            table.require(column, cells.isna() | (cells == size), f"{size} for {model.name}. Check --model")
        precisions |= _precisions(table)
    if len(precisions) > 1:
        raise InputError(f"The files time {' and '.join(sorted(precisions))} weights. Fit each precision by itself.")
    timed = model.quantized(*precisions)
    if timed != model:
        (precision,) = precisions
        tables[0].provenance.notes.append(
            f"The files timed {precision} weights. Simulate with --quantization {precision}."
        )
    return timed


def _precisions(table: Table) -> set[str]:
    if "attn_prefill" in table.rows or "attn_decode" in table.rows:
        return set()  # Attention has no weights.
    if "quant_signature" not in table.rows:
        return {"bf16"}
    signatures = table.rows.quant_signature.astype("string").fillna("none").str.strip().str.lower()
    table.require("quant_signature", signatures.str.match(r"none$|method=fp8\b"), "none, or start with method=fp8")
    return {
        "bf16" if each == "none" else "fp8_block" if re.search(r"block=\W?\d", each) else "fp8" for each in signatures
    }


def read_operators(table: Table, peak: Peak) -> list[Reading]:
    """A file of attention, of linear operators (Vidur's `mlp.csv`) or of MoE."""
    table.parse(sizes=[_DEGREE])
    rows = table.rows
    table.require(_DEGREE, rows[_DEGREE].map(peak.model.splits_over), f"a size that {peak.model.name} splits over")
    timer = rows.get("measurement_type", pd.Series("", rows.index)).astype("string").fillna("").str.strip().str.upper()
    if "measurement_type" in rows:
        table.require("measurement_type", timer.isin(["", "KERNEL_ONLY", *_EVENTS]), "CUDA_EVENT or KERNEL_ONLY")
    table.rows = rows.assign(degree=rows[_DEGREE], with_launch=timer.isin(_EVENTS).astype(bool), file=table.name)
    if "attn_prefill" in rows or "attn_decode" in rows:
        return read_attention(table, peak)
    if "moe_grouped_gemm" in rows:
        return [_read_moe(table, peak)]
    if "attn_pre_proj" in rows:
        return _read_linear(table, peak)
    raise InputError(f"{table.path} times no attention, linear operator, MoE or collective. Leave it out.")


def _read_linear(table: Table, peak: Peak) -> list[Reading]:
    sharded = _ATTENTION_BLOCK | ({} if peak.model.experts else _MLP)
    norms = [name for name in ("post_attention_layernorm",) if name in table.rows] + ["input_layernorm"]
    # Frontier leaves out the residual's `add` where the norm includes it.
    repeated = [*norms, *(name for name in ("add", "emb") if name in table.rows and table.rows[name].notna().any())]
    table.parse(sizes=["num_tokens"], numbers=[*sharded, *repeated])
    table.drop(table.rows.num_tokens == 0, "no work")
    _fill_by_tokens(table, repeated)
    table.drop_untimed(*sharded, *repeated)
    for column, matrix in sharded.items():
        table.drop(table.rows[column] < peak.gemm_s(matrix, table.rows, table.rows.num_tokens), TOO_FAST)
    rows = table.rows.assign(size=table.rows.num_tokens)
    layer_s = rows[[*sharded, *norms]].sum(axis=1) + (2 * rows["add"] if "add" in repeated else 0)
    readings = [Reading("layer", rows.assign(time_s=layer_s))]
    if "emb" in repeated:  # The final norm is like any other.
        readings.append(Reading("embedding", rows.assign(time_s=rows.emb + rows.input_layernorm, file=None)))
    return readings


def _read_moe(table: Table, peak: Peak) -> Reading:
    table.parse(sizes=["num_tokens", "expert_parallel_size"], numbers=["moe_grouped_gemm", *_ROUTING])
    table.drop(table.rows.num_tokens == 0, "no work")
    table.drop(table.rows.expert_parallel_size > 1, "expert parallelism, which the pack prices")
    if "routing_runtime_path" in table.rows:  # This router only forces an even load; no server runs it.
        table.rows.loc[table.rows.routing_runtime_path == "uniform_topk", _ROUTING] = float("nan")
    _fill_by_tokens(table, _ROUTING)
    table.drop_untimed("moe_grouped_gemm", *_ROUTING)
    model, rows = peak.model, table.rows
    experts = pd.Series(expected_active_experts(model, rows.num_tokens.to_numpy()), rows.index)
    if "expert_utilization" in rows:
        table.parse(numbers=["expert_utilization"])
        share = table.rows.expert_utilization
        table.require("expert_utilization", share.isna() | share.between(0, 1, "right"), "above 0 and at most 1")
        experts = (share * model.experts).fillna(experts)
    table.rows = rows = rows.assign(
        assignments=rows.num_tokens * model.experts_per_token,
        experts=experts.round().clip(lower=1).astype(int),
        time_s=rows[["moe_grouped_gemm", *_ROUTING]].sum(axis=1),
    )
    table.drop(rows.moe_grouped_gemm < peak.moe_s(rows), TOO_FAST)
    return Reading("moe", table.rows)


def _fill_by_tokens(table: Table, operators: list[str]) -> None:
    """Operators that every GPU repeats in full are timed in only some rows, and serve all with as many tokens."""
    medians = table.rows.groupby(["num_tokens", "with_launch"])[operators].transform("median")
    table.rows = table.rows.fillna(medians)
