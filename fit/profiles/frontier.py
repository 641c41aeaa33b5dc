"""The CSV files of Frontier and of Vidur, whose format it extends. Each row has a median time for each operator."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.fit.holdout import LEAST_SIZES
from jaxsim.fit.profiles.base import CollectiveRows, KernelRows, Reader, ReadSettings, Rows, attention_rows
from jaxsim.fit.profiles.layer import ProfiledLayer, layer_sizes
from jaxsim.fit.profiles.usable import TOO_FAST
from jaxsim.fit.table import S_PER_MS, Table, read_csv
from jaxsim.specs import Model

_MEDIAN = re.compile(r"time_stats\.(\w+)\.median")
_DEGREE = "num_tensor_parallel_workers"
# Columns that repeat one of the model's `LayerSizes`. Not `vocab_size`, which Vidur pads.
_DIMENSIONS = {
    "n_embd": "hidden_size",
    "hidden_dim": "hidden_size",
    "n_head": "heads",
    "n_q_head": "heads",
    "n_expanded_embd": "intermediate_size",
    "expert_hidden_dim": "intermediate_size",
    "n_kv_head": "kv_heads",
    "head_dim": "head_dim",
    "num_experts": "experts",
    "router_topk": "experts_per_token",
}
_ATTENTION_BLOCK = ["attn_pre_proj", "attn_rope", "attn_post_proj"]
_MLP = ["mlp_up_proj", "mlp_act", "mlp_down_proj"]
# vLLM's names for the operators that are one matrix.
_MATRICES = {
    "attn_pre_proj": "qkv_proj",
    "attn_post_proj": "o_proj",
    "mlp_up_proj": "gate_up_proj",
    "mlp_down_proj": "down_proj",
}
_ROUTING = ["moe_gating_linear", "moe_gating_routing_topk", "moe_shuffling"]
_PHASES = ["attn_prefill", "attn_decode"]
_EVENT_TIMERS = ["CUDA_EVENT", "DEVICE_EVENT"]
_RESIDUALS_A_LAYER = 2
_LIST = r"\[\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]"
_LARGEST_BATCH = 2**20


class Frontier(Reader):
    """Reads files of attention, linear operators, MoE and collectives. None names its model or GPU."""

    title = "Frontier's or Vidur's CSV files"

    def __init__(self, paths: Sequence[Path], provenance: Provenance) -> None:
        super().__init__(paths, provenance)
        tables = [_open(path, provenance) for path in paths]
        self._collectives = [table for table in tables if "collective" in table.rows]
        self._operators = [table for table in tables if "collective" not in table.rows]
        if self._operators:
            self.models = {None: self._operators[0].path}

    @staticmethod
    def recognises(path: Path) -> bool:
        return path.suffix.lower() == ".csv" and any(map(_MEDIAN.fullmatch, read_csv(path, nrows=0).columns))

    def timed_model(self, model: Model) -> Model:
        precisions = set()
        for table in self._operators:
            _check_dimensions(table, model)
            precisions |= _weight_precisions(table)
        if len(precisions) > 1:
            raise InputError(
                f"The files time {' and '.join(sorted(precisions))} weights. Fit each precision by itself."
            )
        timed = model.quantized(*precisions)
        if timed != model:
            (precision,) = precisions
            self.provenance.notes.append(
                f"The files timed {precision} weights. Simulate with --quantization {precision}."
            )
        return timed

    def read(self, settings: ReadSettings) -> Iterator[Rows]:
        yield from map(_read_collective, self._collectives)
        for table in self._operators:
            yield from _read_operators(table, settings.layer)


def _open(path: Path, provenance: Provenance) -> Table:
    """The file, with each operator's median in seconds under the operator's name."""
    table = Table(path, read_csv(path), provenance)
    provenance.profiles.append({"name": table.name})
    medians = {str(column): named[1] for column in table.rows if (named := _MEDIAN.fullmatch(str(column)))}
    table.parse(numbers=list(medians))
    settings = table.rows.loc[:, ~table.rows.columns.str.startswith("time_stats.")]
    table.rows = settings.assign(**{name: table.rows[column] * S_PER_MS for column, name in medians.items()})
    return table


def _times_attention(table: Table) -> bool:
    return any(phase in table.rows for phase in _PHASES)


def _text(table: Table, column: str, default: str = "") -> pd.Series:
    """A column as trimmed text. An empty cell, or every cell if there is no such column, is `default`."""
    cells = table.rows.get(column, pd.Series(default, table.rows.index))
    return cells.astype("string").fillna(default).str.strip()


def _check_dimensions(table: Table, model: Model) -> None:
    columns = [column for column in _DIMENSIONS if column in table.rows]
    table.parse(numbers=columns)
    for column in columns:
        size, cells = getattr(layer_sizes(model), _DIMENSIONS[column]), table.rows[column]
        table.require(column, cells.isna() | (cells == size), f"{size} for {model.name}. Check --model")


def _weight_precisions(table: Table) -> set[str]:
    if _times_attention(table):
        return set()  # Attention has no weights.
    signatures = _text(table, "quant_signature", default="none").str.lower()
    table.require("quant_signature", signatures.str.match(r"none$|method=fp8\b"), "none, or start with method=fp8")
    return set(map(_signature_precision, signatures.unique()))


def _signature_precision(signature: str) -> str:
    if signature == "none":
        return "bf16"
    return "fp8_block" if re.search(r"block=\W?\d", signature) else "fp8"


def _read_collective(table: Table) -> CollectiveRows:
    table.parse(labels=["collective"], sizes=["num_workers", "devices_per_node", "size"])
    table.require("collective", table.rows.collective.isin(table.rows.columns), "the operator that the file timed")
    table.require("devices_per_node", table.rows.devices_per_node > 0, "at least 1")
    rows = table.rows
    table.rows = rows.assign(
        kind=rows.collective,
        gpus=rows.num_workers,
        nodes=-(-rows.num_workers // rows.devices_per_node),
        bytes=rows["size"],
        time_s=np.array([rows.at[line, kind] for line, kind in rows.collective.items()]),
    )
    table.drop_untimed("time_s")
    return CollectiveRows(table)


def _read_operators(table: Table, layer: ProfiledLayer) -> list[KernelRows]:
    """A file of attention, of linear operators (Vidur's `mlp.csv`) or of MoE."""
    table.parse(sizes=[_DEGREE])
    rows, model = table.rows, layer.model
    table.require(_DEGREE, rows[_DEGREE].isin(model.tensor_parallel_sizes), f"a size that {model.name} splits over")
    timer = _text(table, "measurement_type").str.upper()
    table.require("measurement_type", timer.isin(["", "KERNEL_ONLY", *_EVENT_TIMERS]), "CUDA_EVENT or KERNEL_ONLY")
    table.rows = rows.assign(degree=rows[_DEGREE], with_launch=timer.isin(_EVENT_TIMERS).astype(bool), file=table.name)
    if _times_attention(table):
        return _read_attention(table, layer)
    if "moe_grouped_gemm" in rows:
        return [_read_moe(table, layer)]
    if "attn_pre_proj" in rows:
        return _read_linear(table, layer)
    raise InputError(f"{table.path} times no attention, linear operator, MoE or collective. Leave it out.")


def _read_linear(table: Table, layer: ProfiledLayer) -> list[KernelRows]:
    sharded = _ATTENTION_BLOCK if layer.sizes.experts else _ATTENTION_BLOCK + _MLP
    norms = ["input_layernorm"]
    if "post_attention_layernorm" in table.rows:
        norms.insert(0, "post_attention_layernorm")
    # Frontier leaves out the residual's `add` where the norm includes it.
    replicated = [*norms, *(name for name in ("add", "emb") if name in table.rows and table.rows[name].notna().any())]
    table.parse(sizes=["num_tokens"], numbers=[*sharded, *replicated])
    table.drop(table.rows.num_tokens == 0, "no work")
    _fill_replicated(table, replicated)
    table.drop_untimed(*sharded, *replicated)
    for column, matrix in _MATRICES.items():
        if column in sharded:
            table.drop(table.rows[column] < layer.least_gemm_s(matrix, table.rows, table.rows.num_tokens), TOO_FAST)
    rows = table.rows.assign(size=table.rows.num_tokens)
    layer_s = rows[[*sharded, *norms]].sum(axis=1)
    if "add" in replicated:
        layer_s += _RESIDUALS_A_LAYER * rows["add"]
    kernels = [KernelRows("layer", rows.assign(time_s=layer_s))]
    if "emb" in replicated:  # The final norm is like any other.
        kernels.append(KernelRows("embedding", rows.assign(time_s=rows.emb + rows.input_layernorm, file=None)))
    return kernels


def _read_moe(table: Table, layer: ProfiledLayer) -> KernelRows:
    table.parse(sizes=["num_tokens", "expert_parallel_size"], numbers=["moe_grouped_gemm", *_ROUTING])
    table.drop(table.rows.num_tokens == 0, "no work")
    table.drop(table.rows.expert_parallel_size > 1, "expert parallelism, which the pack prices")
    if "routing_runtime_path" in table.rows:  # This router only forces an even load; no server runs it.
        table.rows.loc[table.rows.routing_runtime_path == "uniform_topk", _ROUTING] = float("nan")
    _fill_replicated(table, _ROUTING)
    table.drop_untimed("moe_grouped_gemm", *_ROUTING)
    rows = table.rows
    experts = layer.active_experts(rows.num_tokens)
    if "expert_utilization" in rows:
        table.parse(numbers=["expert_utilization"])
        share = table.rows.expert_utilization
        table.require("expert_utilization", share.isna() | share.between(0, 1, "right"), "above 0 and at most 1")
        experts = (share * layer.sizes.experts).fillna(experts)
    table.rows = rows = rows.assign(
        assignments=rows.num_tokens * layer.sizes.experts_per_token,
        experts=experts.round().clip(lower=1).astype(int),
        time_s=rows[["moe_grouped_gemm", *_ROUTING]].sum(axis=1),
    )
    table.drop(rows.moe_grouped_gemm < layer.least_moe_s(rows), TOO_FAST)
    return KernelRows("moe", table.rows)


def _fill_replicated(table: Table, operators: list[str]) -> None:
    """Operators that every GPU repeats in full are timed in only some rows. Copy them to all with as many tokens."""
    medians = table.rows.groupby(["num_tokens", "with_launch"])[operators].transform("median")
    table.rows = table.rows.fillna(medians)


class _Step(NamedTuple):
    """The requests of one attention row."""

    lengths: tuple[int, ...] = ()  # Of the prefill chunks.
    cached: int = 0
    decodes: int = 0
    context_sum: int = 0
    context_max: int = 0


def _read_attention(table: Table, layer: ProfiledLayer) -> list[KernelRows]:
    """One file may mix steps of one prefill, of several, of decodes, and of both."""
    table.rows = table.rows.assign(**{phase: 0.0 for phase in _PHASES if phase not in table.rows})
    table.parse(sizes=["batch_size", "prefill_chunk_size", "kv_cache_size"], numbers=["attn_kv_cache_save"])
    steps = pd.DataFrame(list(_steps(table)), table.rows.index)
    rows = table.rows.assign(**steps, tokens=steps.lengths.map(sum), chunks=steps.lengths.map(len))
    if "attn_input_reshape" in rows:  # Two events are never simultaneous, whatever the row's label says.
        rows["with_launch"] &= rows.attn_input_reshape != 0
    # The timer of a phase that the step lacks measures only itself.
    kernels_s = rows.attn_prefill.where(rows.tokens > 0, 0) + rows.attn_decode.where(rows.decodes > 0, 0)
    table.rows = rows.assign(kernels_s=kernels_s, time_s=kernels_s + rows.attn_kv_cache_save)
    table.drop(rows.tokens + rows.decodes == 0, "no work")
    table.drop_untimed("kernels_s", "time_s")
    table.drop((table.rows.chunks > 1) & (table.rows.decodes > 0), "several chunks beside decodes")
    _drop_impossible_steps(table, layer)
    rows = table.rows
    return [*attention_rows(rows[rows.chunks <= 1]), KernelRows("chunks", rows[rows.chunks > 1])]


def _steps(table: Table) -> Iterator[_Step]:
    rows = table.rows
    is_prefill, is_mixed = _flags(table, "is_prefill"), _flags(table, "is_true_mixed_batch", optional=True)
    # Frontier's `is_mixed_batch` means prefills of several lengths, with no decodes.
    is_uneven = _flags(table, "is_mixed_batch", optional=True) & ~is_mixed
    uneven_lengths = _lists(table, "seq_lens", is_uneven)
    mixed_lengths = _lists(table, "prefill_seq_lens", is_mixed)
    mixed_cached = _lists(table, "prefill_kv_cache_sizes", is_mixed)
    mixed_contexts = _lists(table, "decode_kv_cache_sizes", is_mixed)
    table.require("batch_size", rows.batch_size <= _LARGEST_BATCH, "a number of requests in one step")
    for line, batch, tokens, context in rows[["batch_size", "prefill_chunk_size", "kv_cache_size"]].itertuples():
        if line in mixed_lengths:
            contexts = mixed_contexts[line]
            yield _Step(mixed_lengths[line], mixed_cached[line][0], len(contexts), sum(contexts), max(contexts))
        elif is_prefill[line]:
            yield _Step(lengths=uneven_lengths.get(line, (tokens,) * batch), cached=context)
        else:
            yield _Step(decodes=batch, context_sum=batch * context, context_max=context)


def _flags(table: Table, column: str, optional: bool = False) -> pd.Series:
    """A column of True and False. An `optional` one is False where it is empty or absent."""
    if column in table.rows or not optional:
        table.require_columns([column])
    words = _text(table, column, default="false" if optional else "").str.lower()
    table.require(column, words.isin(["true", "false"]), "True or False")
    return (words == "true").astype(bool)


def _lists(table: Table, column: str, needed: pd.Series) -> dict[int, tuple[int, ...]]:
    """A column of lists of whole numbers, by line, for the rows in which it is `needed`."""
    if not needed.any():
        return {}
    table.require_columns([column])
    cells = _text(table, column)[needed]
    table.require(column, cells.str.fullmatch(_LIST), "a list such as [16, 32]")
    return {line: tuple(map(int, re.findall(r"\d+", cell))) for line, cell in zip(cells.index, cells, strict=True)}


def _drop_impossible_steps(table: Table, layer: ProfiledLayer) -> None:
    rows = table.rows
    # For the same tokens, equal chunks are the least work.
    chunks = rows.chunks.clip(lower=1)
    too_fast = rows.kernels_s < layer.least_attention_s(rows.assign(tokens=rows.tokens / chunks), chunks)
    table.drop(too_fast, TOO_FAST)
    is_batch = (rows.decodes > 1) & (rows.tokens == 0)
    if _share_kv_blocks(rows[is_batch & ~rows.with_launch], layer):
        table.drop(is_batch[~too_fast], "decodes that share KV blocks, since more context costs less than reading it")


def _share_kv_blocks(batches: pd.DataFrame, layer: ProfiledLayer) -> bool:
    """Whether more context costs these batches of decodes less than reading it from memory would.

    Frontier's profiler gives the decodes of a batch the same KV blocks, so all but one read them from the L2 cache.
    It shows in the batches that should outgrow the cache, but it shortens the others too.
    """
    kv_bytes = batches.context_sum * layer.kv_bytes(batches)
    large = batches.assign(kv_bytes=kv_bytes)[kv_bytes > layer.gpu.l2_cache_bytes]
    s_per_byte = [
        np.polyfit(each.kv_bytes, each.kernels_s, deg=1)[0]
        for _, each in large.groupby(["degree", "decodes"])
        if each.kv_bytes.nunique() >= LEAST_SIZES
    ]
    return bool(s_per_byte) and bool(np.median(s_per_byte) * layer.gpu.memory_bandwidth_bytes_per_s < 1)
