"""Completing a profile's rows with the pack, where they measure too much or too little."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsim.costs import Curve, KernelCosts, MoeCost
from jaxsim.fit.measurements import Family, Measurements
from jaxsim.fit.operators import columns, spans_contexts
from jaxsim.fit.solver import UNFITTED
from jaxsim.step import Shard
from jaxsim.step.operators import by_tokens_s

_Cost = TypeVar("_Cost", Curve, MoeCost)

_SMALLEST_SHARE = 0.1  # Of a family's rows: those in which the launch stands out most.
_FURTHER_CACHED = (1024, 8192)  # The pack's prefill is close to straight in the cached tokens.


def without_launch(rows: Measurements, shard: Shard, notes: list[str]) -> Measurements:
    """A time between CUDA events includes the wait for the CPU's launch, which CUDA graphs remove.

    The launch is what the smallest rows take beyond the pack's time. A busy GPU hides some or all of it, so a kernel's
    own time lies between its row's and that less the launch. Of those times, take the nearest to the pack's.
    """
    corrected, launches = dict(rows), []
    for family, each in rows.items():
        if len(timed := each[each.with_launch]):
            pack_s, time_s = _pack_s(family, timed, shard), timed.time_s.to_numpy()
            launch_s = max(np.median((time_s - pack_s)[pack_s <= np.quantile(pack_s, _SMALLEST_SHARE)]), 0)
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
    """Prefills that were timed with hardly any cached tokens get, as further rows, the pack's growth with them."""
    if "prefill" not in rows or spans_contexts(prefills := rows["prefill"]):
        return rows
    least = prefills[prefills.cached == prefills.cached.min()]
    rest_s = least.time_s - _pack_s("prefill", least, shard)
    further = [least.assign(cached=least.cached + cached) for cached in _FURTHER_CACHED]
    derived = [each.assign(time_s=rest_s + _pack_s("prefill", each, shard)) for each in further]
    notes.append(
        f"TP {shard.parallelism.tensor} has too few prefills over cached tokens. What those add comes from the pack."
    )
    return rows | {"prefill": pd.concat([prefills, *derived], ignore_index=True)}


def _pack_s(family: Family, rows: pd.DataFrame, shard: Shard) -> Float[np.ndarray, " rows"]:
    """What `shard`, which has no measured kernels, expects of these rows."""
    shard, model = jax.tree.map(np.asarray, shard), shard.model  # So that nothing is compiled.
    free = _free(Curve(UNFITTED, (1,)), sizes=1)
    match family:
        case "layer":
            return _saved_s(shard, KernelCosts(layer=free), rows["size"]) / model.layers
        case "embedding":
            return _saved_s(shard, KernelCosts(embedding=free), rows["size"])
        case "moe":
            moe = _free(MoeCost(UNFITTED, (1,)), sizes=2)
            return _saved_s(shard, KernelCosts(moe=moe), rows.assignments // model.experts_per_token) / model.moe_layers
    pack, shape = shard.hardware.pack, shard.attention_shape()
    if family == "chunks":
        chunks = rows.lengths.map(len).to_numpy()
        # Equal chunks with as many pairs of tokens.
        tokens = np.array([np.sqrt(np.mean(np.square(lengths))) for lengths in rows.lengths])
        return np.asarray(pack.prefill_s(shape, tokens, rows.cached.to_numpy(), chunks))
    tokens, cached, decodes, *contexts = columns(rows, "tokens", "cached", "decodes", "context_sum", "context_max")
    prefill_s, decode_s = pack.prefill_s(shape, tokens, cached), pack.time_s("decode", shape, decodes, *contexts)
    return np.asarray(prefill_s * (tokens > 0) + decode_s * (decodes > 0))


def _free(module: _Cost, sizes: int) -> _Cost:
    zeros: Any = 0 * module.basis(*np.ones(sizes))
    return dataclasses.replace(module, weights=zeros)


def _saved_s(shard: Shard, free: KernelCosts, tokens: pd.Series) -> Float[np.ndarray, " rows"]:
    """The time of a family in the whole model: what the step would save if it were `free`."""
    whole_s, rest_s = (
        sum(by_tokens_s(each, tokens.to_numpy()).values()) for each in (shard, dataclasses.replace(shard, kernels=free))
    )
    return np.asarray(whole_s - rest_s)
