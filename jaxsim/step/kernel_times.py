"""A shard's kernels at the ends of the grids' cells, before any calibration.

Compiling this for each model, GPU and parallelism would take a second. NumPy takes a few hundredths of that, so JAX
is used only if the shard itself is traced.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxsim.costs.numbers import is_traced
from jaxsim.costs.pack.work import Times
from jaxsim.step.attention import Attention
from jaxsim.step.carry_over import carried_over_s
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, GRIDS
from jaxsim.step.operators import by_group_tokens_s, by_sequences_s, by_tokens_s
from jaxsim.step.shard import Shard

_OPERATORS = {"tokens": by_tokens_s, "group_tokens": by_group_tokens_s, "sequences": by_sequences_s}


class KernelTimes(NamedTuple):
    operators_s: dict[str, dict[str, Times]]  # By the size that they follow, and then by name.
    by_decodes: Float[Any, "2 doublings entries"]
    by_prefill_tokens: Float[Any, "2 doublings 2"]
    by_chunk: Float[Any, "chunk_cells 4"]
    prefill_launch_s: Float[Any, ""]


def kernel_times(shard: Shard) -> KernelTimes:
    structure: Any
    leaves, structure = jax.tree.flatten(dataclasses.replace(shard, fabric=None))
    if is_traced(leaves):
        return _compiled(structure.unflatten(leaves))
    return _remembered(structure, tuple((np.shape(leaf), np.asarray(leaf, float).tobytes()) for leaf in leaves))


@functools.lru_cache(maxsize=128)
def _remembered(structure: Any, leaves: tuple[tuple[tuple[int, ...], bytes], ...]) -> KernelTimes:
    return _kernel_times(structure.unflatten([np.frombuffer(values).reshape(shape) for shape, values in leaves]))


def _kernel_times(shard: Shard) -> KernelTimes:
    attention = Attention(shard)
    launch_s, tokens = attention.launch_s, CHUNK_TOKENS.ends[:, :, None, None]
    corners_s = (attention.prefill_s(tokens, CHUNK_CACHED.ends) - launch_s) * (tokens > 0)
    in_tokens = CHUNK_TOKENS.lines(corners_s)  # Power of tokens, token cell, end of the cached cell, cached cell.
    in_both = CHUNK_CACHED.lines(in_tokens.transpose(2, 3, 0, 1))
    return KernelTimes(
        {size: carried_over_s(shard, _OPERATORS[size], grid.ends) for size, grid in GRIDS.items()},
        attention.by_decodes(DOUBLINGS.ends),
        attention.by_prefill_tokens(DOUBLINGS.ends),
        in_both.transpose(3, 1, 0, 2).reshape(-1, 4),
        launch_s,
    )


_compiled = jax.jit(_kernel_times)
