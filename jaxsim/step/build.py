"""Reducing a shard's operators to a `StepCost`, outside the engine's loop and differentiably."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim.costs import Calibration
from jaxsim.costs.monotone import Seconds
from jaxsim.specs.parallelism import MAX_STAGES
from jaxsim.step.attention import Attention
from jaxsim.step.batch import Batch
from jaxsim.step.communication import PIPELINE_SEND, Exchange, exchanges_s
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, GRIDS, TOKENS, StepCost
from jaxsim.step.operators import by_group_tokens_s, by_sequences_s, by_tokens_s
from jaxsim.step.shard import Shard

_OPERATORS = {"tokens": by_tokens_s, "group_tokens": by_group_tokens_s, "sequences": by_sequences_s}


def step_cost(shard: Shard, calibration: Calibration) -> StepCost:
    """Tabulate the whole model's step. Differentiable in the kernels, the hardware, the fabric and `calibration`."""
    return _step_cost(shard, calibration, exchanges_s(shard, calibration))


def step_breakdown(shard: Shard, calibration: Calibration, batch: Batch) -> dict[str, Float[Array, ""]]:
    """Seconds by operator, for all layers together. They sum to `step_cost(shard, calibration).step_s(batch)`.

    In a mixed step, the prefill has the time that it would take alone, and the decodes have what they add to it.
    """
    return _step_breakdown(shard, calibration, exchanges_s(shard, calibration), batch)


@jax.jit
def _step_cost(shard: Shard, calibration: Calibration, exchanged_s: dict[Exchange, Seconds]) -> StepCost:
    calibration, attention = jax.tree.map(jnp.abs, calibration), Attention(shard)
    launch_s, operators_s = attention.launch_s, _operators_s(shard, calibration, exchanged_s)
    # The second is a share of the prefill's time, which is scaled already.
    by_prefill_tokens = attention.by_prefill_tokens(DOUBLINGS.ends) * jnp.array([[[calibration.decode_attention, 1.0]]])
    by_size = {
        size: grid.table(sum(operators_s[size].values())) if operators_s[size] else jnp.zeros((grid.cells, 2))
        for size, grid in GRIDS.items()
    }
    return StepCost(
        by_tokens=by_size["tokens"],
        by_group_tokens=by_size["group_tokens"],
        by_sequences=by_size["sequences"],
        by_decodes=DOUBLINGS.table(calibration.decode_attention * attention.by_decodes(DOUBLINGS.ends)),
        by_prefill_tokens=DOUBLINGS.table(by_prefill_tokens),
        by_chunk=calibration.prefill_attention * _chunk_table(attention, launch_s),
        prefill_launch_s=calibration.prefill_attention * launch_s,
        uneven_by_tokens=_uneven_table(shard, operators_s["tokens"]),
        by_stage=jnp.asarray(_stage_shares(shard)),
        ranks=jnp.asarray(float(shard.parallelism.data), float),
        front_end_s=calibration.front_end_s,
        front_end_token_s=calibration.front_end_token_s,
    )


@jax.jit
def _step_breakdown(
    shard: Shard, calibration: Calibration, exchanged_s: dict[Exchange, Seconds], batch: Batch
) -> dict[str, Float[Array, ""]]:
    cost, sequences = _step_cost(shard, calibration, exchanged_s), batch.decodes + batch.chunks
    prefill_s = jnp.where(batch.chunks > 0, cost.prefill_launch_s + batch.chunk_s, 0)
    times_s = {"prefill_attention": prefill_s, "decode_attention": cost.attention_s(batch) - prefill_s}
    sizes = {"tokens": batch.padded_tokens, "group_tokens": batch.group_tokens, "sequences": sequences}
    for size, at_ends in _operators_s(shard, jax.tree.map(jnp.abs, calibration), exchanged_s).items():
        if at_ends:
            table = GRIDS[size].table(jnp.stack(list(at_ends.values()), axis=-1))
            for name, time_s in zip(at_ends, GRIDS[size].look_up(table, sizes[size]), strict=True):
                times_s[name] = times_s.get(name, 0) + time_s
    return {name: jnp.where(sequences > 0, time_s, 0) for name, time_s in times_s.items()}


def _operators_s(
    shard: Shard, calibration: Calibration, exchanged_s: dict[Exchange, Seconds]
) -> dict[str, dict[str, Seconds]]:
    """Kernels and exchanges by the size that they follow and then by name, at the ends of that size's cells."""
    times_s = {size: _OPERATORS[size](shard, calibration, grid.ends) for size, grid in GRIDS.items()}
    for (name, size, *_), time_s in exchanged_s.items():
        times_s[size][name] = times_s[size].get(name, 0) + time_s
    return times_s


def _uneven_table(shard: Shard, by_tokens: dict[str, Seconds]) -> Float[Array, "token_cells 4"]:
    if shard.parallelism.pipeline == 1:
        return jnp.zeros((TOKENS.cells, 4))
    parts_s = [
        sum((time_s for name, time_s in by_tokens.items() if name.startswith(start)), jnp.zeros(TOKENS.ends.shape))
        for start in ("expert", PIPELINE_SEND)
    ]
    return TOKENS.table(jnp.stack(parts_s, axis=-1))


def _stage_shares(shard: Shard) -> Float[np.ndarray, "stages 2"]:
    model, shares = shard.model, np.zeros((MAX_STAGES, 2))
    for stage, layers in enumerate(shard.parallelism.stage_layers(model)):
        shares[stage] = len(layers) / model.layers, model.moe_layers_among(layers) / max(model.moe_layers, 1)
    return shares


def _chunk_table(attention: Attention, launch_s: Float[Array, ""]) -> Float[Array, "chunk_cells 4"]:
    tokens = CHUNK_TOKENS.ends[:, :, None, None]
    corners_s = (attention.prefill_s(tokens, CHUNK_CACHED.ends) - launch_s) * (tokens > 0)
    in_tokens = CHUNK_TOKENS.lines(corners_s)  # Power of tokens, token cell, end of the cached cell, cached cell.
    in_both = CHUNK_CACHED.lines(in_tokens.transpose(2, 3, 0, 1))
    return in_both.transpose(3, 1, 0, 2).reshape(-1, 4)
