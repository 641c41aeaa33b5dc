"""How the steps of a logged run change with the costs, while their contents stay as they were."""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.serving.engine.schedule_log import ScheduleLog, Turn
from jaxsim.serving.scheduler import Scheduler
from jaxsim.serving.statistics import Spread, ratio
from jaxsim.step import Batch, StepCost

BLOCK_ROWS = 4096
# Steps within about this fraction of an ITL percentile move it.
_NEAR = 0.05


def turns_of(rows: Int[Array, "*turns 9"]) -> Turn:
    return Turn(*(rows[..., column].astype(jnp.int64) for column in range(len(Turn._fields))))


def batch_of(turn: Turn, chunk_s: Float[ArrayLike, "*turns"], scheduler: Scheduler) -> Batch:
    return Batch(
        decodes=turn.decodes,
        context_sum=turn.decodes * turn.context_mean,
        context_max=turn.context_max,
        chunks=turn.chunks,
        prefill_tokens=turn.prefill_tokens,
        chunk_s=jnp.float64(chunk_s),
        padded_tokens=scheduler.padded_tokens(turn.decodes + turn.prefill_tokens),
        window_sum=turn.decodes * turn.window_mean,
    )


def step_changes_s(cost: StepCost, change: StepCost, scheduler: Scheduler, log: ScheduleLog) -> Float[Array, " rows"]:
    """The tangent of each turn's mean step, given that of the cost."""

    def of_chunks(chunks: Array) -> Array:
        return jax.jvp(lambda cost: jax.vmap(cost.chunk_s)(chunks[:, 1], chunks[:, 2]), (cost,), (change,))[1]

    def of_steps(turns: Array, chunk_s: Array, chunk_change_s: Array) -> Array:
        def steps_s(cost: StepCost, chunk_s: Array) -> Array:
            return jax.vmap(cost.step_s)(batch_of(turns_of(turns), chunk_s, scheduler))

        return jax.jvp(steps_s, (cost, chunk_s.astype(float)), (change, chunk_change_s))[1]

    by_turn_s = jax.ops.segment_sum(
        _on_used_rows(of_chunks, log.chunk_count, log.chunks), log.chunks[:, 0], len(log.turns)
    )
    return _on_used_rows(of_steps, log.turn_count, log.turns, log.turn_times_s[:, 1], by_turn_s)


def gap_changes(spread: Spread, step_change_s: Float[Array, " rows"], log: ScheduleLog) -> Spread:
    """The tangent of the ITL statistics: each decode in a step sees that step as a gap."""
    turn, step_s = turns_of(log.turns), log.turn_times_s[:, 0].astype(float)
    gaps = turn.steps * turn.decodes
    deviation_s = step_s - ratio(jnp.sum(gaps * step_s), jnp.sum(gaps))
    std_change_s = jnp.sum(ratio(gaps * deviation_s, jnp.sum(gaps) * spread.std_s) * step_change_s)
    near = gaps / (1 + ((ratio(step_s, spread.percentiles_s[:, None]) - 1) / _NEAR) ** 4)
    return Spread(std_change_s, ratio(spread.percentiles_s, near @ step_s) * (near @ step_change_s))


def _on_used_rows(function: Callable[..., Array], used: Int[Array, ""], *tables: Array) -> Float[Array, " rows"]:
    """A log has far more rows than most runs fill, so it is taken in blocks and the empty ones are skipped."""

    @jax.checkpoint
    def on_block(block: tuple[Array, ...]) -> Array:
        start, *rows = block
        return lax.cond(eqxi.unvmap_any(start < used), function, lambda *_: jnp.zeros(BLOCK_ROWS), *rows)

    blocks = (table.reshape(-1, BLOCK_ROWS, *table.shape[1:]) for table in tables)
    return lax.map(on_block, (jnp.arange(0, len(tables[0]), BLOCK_ROWS), *blocks)).reshape(-1)
