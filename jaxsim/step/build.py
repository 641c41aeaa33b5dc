"""Reducing a shard's operators to a `StepCost`, outside the engine's loop and differentiably."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.costs import Calibration
from jaxsim.step.attention import Attention
from jaxsim.step.batch import Batch
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, SEQUENCES, TOKENS, StepCost
from jaxsim.step.operators import by_sequences_s, by_tokens_s
from jaxsim.step.shard import Shard


@jax.jit
def step_cost(shard: Shard, calibration: Calibration) -> StepCost:
    """Tabulate the whole model's step. Differentiable in the kernels, the hardware's numbers and `calibration`."""
    calibration, attention = jax.tree.map(jnp.abs, calibration), Attention(shard)
    launch_s = attention.launch_s
    # The second is a share of the prefill's time, which is scaled already.
    by_prefill_tokens = attention.by_prefill_tokens(DOUBLINGS.ends) * jnp.array([[[calibration.decode_attention, 1.0]]])
    return StepCost(
        by_tokens=TOKENS.table(jnp.asarray(sum(by_tokens_s(shard, calibration, TOKENS.ends).values()))),
        by_sequences=SEQUENCES.table(jnp.asarray(sum(by_sequences_s(shard, calibration, SEQUENCES.ends).values()))),
        by_decodes=DOUBLINGS.table(calibration.decode_attention * attention.by_decodes(DOUBLINGS.ends)),
        by_prefill_tokens=DOUBLINGS.table(by_prefill_tokens),
        by_chunk=calibration.prefill_attention * _chunk_table(attention, launch_s),
        prefill_launch_s=calibration.prefill_attention * launch_s,
        front_end_s=calibration.front_end_s,
        front_end_token_s=calibration.front_end_token_s,
    )


@jax.jit
def step_breakdown(shard: Shard, calibration: Calibration, batch: Batch) -> dict[str, Float[Array, ""]]:
    """Seconds by operator, for all layers together. They sum to `step_cost(shard, calibration).step_s(batch)`.

    In a mixed step, the prefill has the time that it would take alone, and the decodes have what they add to it.
    """
    calibration, cost, sequences = (
        jax.tree.map(jnp.abs, calibration),
        step_cost(shard, calibration),
        batch.decodes + batch.chunks,
    )
    prefill_s = jnp.where(batch.chunks > 0, cost.prefill_launch_s + batch.chunk_s, 0)
    times_s = {"prefill_attention": prefill_s, "decode_attention": cost.attention_s(batch) - prefill_s}
    for grid, operators, size in ((TOKENS, by_tokens_s, batch.padded_tokens), (SEQUENCES, by_sequences_s, sequences)):
        at_ends = operators(shard, calibration, grid.ends)
        table = grid.table(jnp.stack(list(at_ends.values()), axis=-1))
        times_s |= zip(at_ends, grid.look_up(table, size), strict=True)
    return {name: jnp.where(sequences > 0, time_s, 0) for name, time_s in times_s.items()}


def _chunk_table(attention: Attention, launch_s: Float[Array, ""]) -> Float[Array, "chunk_cells 4"]:
    tokens = CHUNK_TOKENS.ends[:, :, None, None]
    corners_s = (attention.prefill_s(tokens, CHUNK_CACHED.ends) - launch_s) * (tokens > 0)
    in_tokens = CHUNK_TOKENS.lines(corners_s)  # Power of tokens, token cell, end of the cached cell, cached cell.
    in_both = CHUNK_CACHED.lines(in_tokens.transpose(2, 3, 0, 1))
    return in_both.transpose(3, 1, 0, 2).reshape(-1, 4)
