"""A shard's kernel times at the ends of the grids' cells, before any calibration.

Compiling this for each model, GPU and parallelism would take a second. NumPy takes a few hundredths of that, so JAX
is used only if the shard itself is traced.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxsim.arrays import as_float, is_traced, library
from jaxsim.costs.attention import SPILL_TOKENS
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, GRIDS
from jaxsim.step.overlap import NoOverlap
from jaxsim.step.parts import Part
from jaxsim.step.shard import Shard
from jaxsim.step.sources import AttentionCosts, attention_costs, operator_costs

# The columns of `ComputeTimes.by_decodes`: for each kind of attention a constant, and then the factors of its terms.
_SLIDING_COLUMNS, _DECODE_COLUMNS, _MIXED_COLUMNS = 2, 3, 3 + len(SPILL_TOKENS)
CONSTANT_COLUMNS = (0, _SLIDING_COLUMNS, _SLIDING_COLUMNS + _DECODE_COLUMNS)


class ComputeTimes(NamedTuple):
    """For all layers together. The last four fields are attention's, and become those of `StepCost`."""

    parts_s: dict[Part, Seconds]
    by_decodes: Float[Any, "2 doublings entries"]
    by_prefill_tokens: Float[Any, "2 doublings 2"]
    by_chunk: Float[Any, "chunk_cells 4"]
    prefill_launch_s: Float[Any, ""]


def compute_times(shard: Shard) -> ComputeTimes:
    structure: Any
    leaves, structure = jax.tree.flatten(dataclasses.replace(shard, fabric=None, overlap=NoOverlap()))
    if is_traced(leaves):
        return _compiled(structure.unflatten(leaves))
    return _remembered(structure, tuple((np.shape(leaf), np.asarray(leaf, float).tobytes()) for leaf in leaves))


@functools.lru_cache(maxsize=128)
def _remembered(structure: Any, leaves: tuple[tuple[tuple[int, ...], bytes], ...]) -> ComputeTimes:
    return _compute_times(structure.unflatten([np.frombuffer(values).reshape(shape) for shape, values in leaves]))


def _compute_times(shard: Shard) -> ComputeTimes:
    parts_s = _parts_s(shard)
    if shard.reference is not None:
        parts_s = _carried_over_s(parts_s, shard.reference)
    attentions = attention_costs(shard)
    launch_s = as_float(sum(each.layers * each.prefill.launch_s for each in attentions))
    return ComputeTimes(
        parts_s,
        _by_decodes(attentions, DOUBLINGS.ends),
        _by_prefill_tokens(attentions, DOUBLINGS.ends),
        _by_chunk(attentions, launch_s),
        launch_s,
    )


_compiled = jax.jit(_compute_times)


def _parts_s(shard: Shard) -> dict[Part, Seconds]:
    parts_s: dict[Part, Any] = {}
    for cost in operator_costs(shard):
        parts_s[cost.part] = parts_s.get(cost.part, 0) + cost.time_s(GRIDS[cost.part.follows].ends)
    return parts_s


def _carried_over_s(parts_s: dict[Part, Seconds], reference: Shard) -> dict[Part, Seconds]:
    """Scale the pack's times to the level of a profile that was taken at another precision or size.

    A pack and a profile can differ by a third on the same kernels. If one flag swapped them, that difference would look
    like the flag's effect. So the pack gives only the ratio between the two cases.
    """
    profile_s, pack_s = _parts_s(reference), _parts_s(reference.without_profile())

    def group(part: Part) -> tuple[str, bool]:
        return part.follows, part.role in ("router", "experts")

    def group_s(times_s: dict[Part, Seconds], like: Part) -> Seconds:
        alike = (time_s for part, time_s in times_s.items() if group(part) == group(like))
        return sum(alike, np.zeros(GRIDS[like.follows].ends.shape))

    return {
        part: _never_falling(time_s * group_s(profile_s, part) / group_s(pack_s, part))
        for part, time_s in parts_s.items()
    }


def _never_falling(at_ends: Seconds) -> Seconds:
    in_order = at_ends.T.ravel()
    return library(at_ends).maximum.accumulate(in_order).reshape(-1, 2).T


def _by_chunk(attentions: Sequence[AttentionCosts], launch_s: Seconds) -> Float[Any, "chunk_cells 4"]:
    """For each cell of tokens and of cached tokens, the bilinear function through its corners."""
    tokens = CHUNK_TOKENS.ends[:, :, None, None]
    whole_s = sum(each.layers * each.prefill(tokens, CHUNK_CACHED.ends) for each in attentions)
    corners_s = (whole_s - launch_s) * (tokens > 0)
    in_tokens = CHUNK_TOKENS.lines(corners_s)  # Power of tokens, token cell, end of the cached cell, cached cell.
    in_both = CHUNK_CACHED.lines(in_tokens.transpose(2, 3, 0, 1))
    return in_both.transpose(3, 1, 0, 2).reshape(-1, 4)


def _by_decodes(attentions: Sequence[AttentionCosts], decodes: Sizes) -> Float[Any, "*rows entries"]:
    sliding, decode, mixed = (
        np.zeros((*decodes.shape, columns)) for columns in (_SLIDING_COLUMNS, _DECODE_COLUMNS, _MIXED_COLUMNS)
    )
    for each in attentions:
        coefficients = each.layers * each.decode.coefficients(decodes)
        if window := each.attention.shape.window:
            # The longest context is taken to fill the window, which keeps a step affine in it.
            sliding = sliding + coefficients @ np.array([[1, 0], [0, 1], [window, 0]])
        else:
            decode, mixed = decode + coefficients, mixed + each.layers * each.mixed.coefficients(decodes)
    return library(sliding, decode, mixed).concatenate([sliding, decode, mixed], axis=-1)


def _by_prefill_tokens(attentions: Sequence[AttentionCosts], tokens: Sizes) -> Float[Any, "*rows 2"]:
    """In a mixed step: seconds for each decode, and the share of the prefill's time, as a mean over the layers."""
    full = [each for each in attentions if not each.attention.shape.window]
    if not full:
        return np.broadcast_to([0.0, 1.0], (*tokens.shape, 2))
    layers = sum(each.layers for each in full)
    weights = (np.array([each.layers, each.layers / layers]).reshape(*(1,) * tokens.ndim, 2) for each in full)
    return sum(each.mixed.chunk_coefficients(tokens) * weight for each, weight in zip(full, weights, strict=True))
