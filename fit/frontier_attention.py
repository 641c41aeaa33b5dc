"""Frontier's and Vidur's attention files, which mix single-request, multi-request and mixed rows."""

import re

import numpy as np
import pandas as pd

from jaxsim.fit.holdout import LEAST_SIZES
from jaxsim.fit.measurements import Reading, attention_readings
from jaxsim.fit.pack.usable import TOO_FAST
from jaxsim.fit.peak import Peak
from jaxsim.fit.table import Table

_LIST = r"\[\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]"


def read_attention(table: Table, peak: Peak) -> list[Reading]:
    table.rows = table.rows.assign(**{name: 0.0 for name in ("attn_prefill", "attn_decode") if name not in table.rows})
    table.parse(sizes=["batch_size", "prefill_chunk_size", "kv_cache_size"], numbers=["attn_kv_cache_save"])
    _describe_steps(table)
    rows = table.rows
    if "attn_input_reshape" in rows:  # Two events are never simultaneous, whatever the row's label says.
        rows["with_launch"] &= rows.attn_input_reshape != 0
    # The timer of a phase that the step lacks measures only itself.
    kernels_s = rows.attn_prefill.where(rows.tokens > 0, 0) + rows.attn_decode.where(rows.decodes > 0, 0)
    table.rows = rows.assign(kernels_s=kernels_s, time_s=kernels_s + rows.attn_kv_cache_save)
    table.drop(rows.tokens + rows.decodes == 0, "no work")
    table.drop_untimed("kernels_s", "time_s")
    table.drop((table.rows.chunks > 1) & (table.rows.decodes > 0), "several chunks beside decodes")
    _drop_impossible(table, peak)
    rows = table.rows
    return [*attention_readings(rows[rows.chunks <= 1]), Reading("chunks", rows[rows.chunks > 1])]


def _describe_steps(table: Table) -> None:
    """Add the fields of `AttentionWork`, and the number of `chunks` with their `lengths`."""
    rows = table.rows
    is_prefill, is_mixed = _flags(table, "is_prefill"), _flags(table, "is_true_mixed_batch", optional=True)
    # Frontier's `is_mixed_batch` means prefills of several lengths, with no decodes.
    is_uneven = _flags(table, "is_mixed_batch", optional=True) & ~is_mixed
    uneven, beside = _lists(table, "seq_lens", is_uneven), _lists(table, "prefill_seq_lens", is_mixed)
    cached, contexts = (_lists(table, f"{phase}_kv_cache_sizes", is_mixed) for phase in ("prefill", "decode"))
    table.require("batch_size", rows.batch_size <= 2**20, "a number of requests in one step")
    steps = []
    for line, batch, tokens, context in rows[["batch_size", "prefill_chunk_size", "kv_cache_size"]].itertuples():
        if line in beside:
            steps.append((beside[line], cached[line][0], len(contexts[line]), sum(contexts[line]), max(contexts[line])))
        elif is_prefill[line]:
            steps.append((uneven.get(line, (tokens,) * batch), context, 0, 0, 0))
        else:
            steps.append(((), 0, batch, batch * context, context))
    work = pd.DataFrame(steps, rows.index, ["lengths", "cached", "decodes", "context_sum", "context_max"])
    table.rows = rows.assign(**work, tokens=work.lengths.map(sum), chunks=work.lengths.map(len))


def _flags(table: Table, column: str, optional: bool = False) -> pd.Series:
    if optional and column not in table.rows:
        return pd.Series(False, table.rows.index)
    table.require_columns([column])
    words = table.rows[column].astype("string").str.strip().str.lower().fillna("false" if optional else "")
    table.require(column, words.isin(["true", "false"]), "True or False")
    return (words == "true").astype(bool)


def _lists(table: Table, column: str, needed: pd.Series) -> dict[int, tuple[int, ...]]:
    """By line, for the rows in which it is `needed`."""
    if not needed.any():
        return {}
    table.require_columns([column])
    cells = table.rows[column][needed].astype("string").fillna("").str.strip()
    table.require(column, cells.str.fullmatch(_LIST), "a list such as [16, 32]")
    return {line: tuple(map(int, re.findall(r"\d+", cell))) for line, cell in zip(cells.index, cells, strict=True)}


def _drop_impossible(table: Table, peak: Peak) -> None:
    rows = table.rows
    # For the same tokens, equal chunks are the least work.
    chunks = rows.chunks.clip(lower=1)
    too_fast = rows.kernels_s < peak.attention_s(rows.assign(tokens=rows.tokens / chunks), chunks)
    table.drop(too_fast, TOO_FAST)
    is_batch = (rows.decodes > 1) & (rows.tokens == 0)
    if _outruns_memory(rows[is_batch & ~rows.with_launch], peak):
        table.drop(is_batch[~too_fast], "decodes that share KV blocks, since more context costs less than reading it")


def _outruns_memory(batches: pd.DataFrame, peak: Peak) -> bool:
    """Frontier's profiler gives the decodes of a batch the same KV blocks, so all but one read them from the L2 cache.

    It shows in the batches that should outgrow the cache, but it shortens the others too.
    """
    kv_bytes = batches.context_sum * batches.degree.map(peak.model.kv_bytes)
    large = batches.assign(kv_bytes=kv_bytes)[kv_bytes > peak.gpu.l2_cache_bytes]
    s_per_byte = [
        np.polyfit(each.kv_bytes, each.kernels_s, deg=1)[0]
        for _, each in large.groupby(["degree", "decodes"])
        if each.kv_bytes.nunique() >= LEAST_SIZES
    ]
    return bool(s_per_byte) and bool(np.median(s_per_byte) * peak.gpu.memory_bandwidth_bytes_per_s < 1)
