"""Correcting a model's rows with the GPU's pack: taking off launch overhead, and adding contexts that they lack."""

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsim.fit.kernels.operators import attention_work, spans_contexts
from jaxsim.fit.profiles.base import Family, Measurements
from jaxsim.specs.operators import DENSE_LAYERS, EMBEDDING, MOE
from jaxsim.step import Shard
from jaxsim.step.sources import operator_costs

_SMALLEST_SHARE = 0.1  # Of a family's rows: those in which the launch stands out most.
_FURTHER_CACHED = (1024, 8192)  # The pack's prefill is close to straight in the cached tokens.


def without_launch(rows: Measurements, shard: Shard, notes: list[str]) -> Measurements:
    """Take the wait for the CPU's launch, which CUDA graphs remove, off the rows that were timed with CUDA events.

    The launch is what the smallest rows take beyond the pack's time. A busy GPU hides some or all of it, so a kernel's
    own time lies between its row's and that less the launch. Of those times, take the nearest to the pack's.
    """
    corrected, launches = dict(rows), []
    for family, each in rows.items():
        if len(timed := each[each.with_launch]):
            pack_s, time_s = _pack_s(family, timed, shard), timed.time_s.to_numpy()
            is_small = pack_s <= np.quantile(pack_s, _SMALLEST_SHARE)
            launch_s = max(np.median((time_s - pack_s)[is_small]), 0)
            corrected[family] = each.copy()
            corrected[family].loc[timed.index, "time_s"] = pack_s.clip(time_s - launch_s, time_s)
            launches.append(f"{family} {launch_s * 1e6:.0f}")
    if launches:
        notes.append(
            f"TP {shard.parallelism.tensor} has rows timed with CUDA events. Launch overhead was taken off them, "
            f"down to the pack's time and by at most (us): {', '.join(launches)}. Errors are for the rows as measured."
        )
    return corrected


def with_contexts(rows: Measurements, shard: Shard, notes: list[str]) -> Measurements:
    """If prefills were timed with hardly any cached tokens, add rows that grow with them as the pack's times do."""
    if "prefill" not in rows or spans_contexts(prefills := rows["prefill"]):
        return rows
    least = prefills[prefills.cached == prefills.cached.min()]
    beyond_pack_s = least.time_s - _pack_s("prefill", least, shard)
    further = [least.assign(cached=least.cached + cached) for cached in _FURTHER_CACHED]
    derived = [each.assign(time_s=beyond_pack_s + _pack_s("prefill", each, shard)) for each in further]
    notes.append(
        f"TP {shard.parallelism.tensor} has too few prefills over cached tokens. What those add comes from the pack."
    )
    return rows | {"prefill": pd.concat([prefills, *derived], ignore_index=True)}


def _pack_s(family: Family, rows: pd.DataFrame, shard: Shard) -> Float[np.ndarray, " rows"]:
    """The times that `shard`, which has no measured kernels, gives these rows."""
    shard, model = jax.tree.map(np.asarray, shard), shard.model  # So that nothing is compiled.
    if family == "layer":
        return _family_s(shard, DENSE_LAYERS, rows["size"]) / model.layers
    if family == "embedding":
        return _family_s(shard, EMBEDDING, rows["size"])
    if family == "moe":
        return _family_s(shard, MOE, rows.assignments // model.experts_per_token) / model.moe_layers
    return _attention_s(family, rows, shard)


def _family_s(shard: Shard, family: str, tokens: pd.Series) -> Float[np.ndarray, " rows"]:
    """The time of one family of operators in the whole model."""
    costs = (cost for cost in operator_costs(shard) if shard.family_of(cost.covers[0]) == family)
    return np.asarray(sum(cost.time_s(tokens.to_numpy()) for cost in costs))


def _attention_s(family: Family, rows: pd.DataFrame, shard: Shard) -> Float[np.ndarray, " rows"]:
    pack, shape = shard.hardware.pack, shard.attention_shape()
    if family == "chunks":
        # Equal chunks with as many pairs of tokens.
        tokens = np.array([np.sqrt(np.mean(np.square(lengths))) for lengths in rows.lengths])
        return np.asarray(pack.prefill_s(shape, tokens, rows.cached.to_numpy(), rows.lengths.map(len).to_numpy()))
    work = attention_work(rows)
    prefill_s = pack.prefill_s(shape, work.tokens, work.cached)
    decode_s = pack.time_s("decode", shape, work.decodes, work.context_sum, work.context_max)
    return np.where(work.tokens > 0, prefill_s, 0) + np.where(work.decodes > 0, decode_s, 0)
