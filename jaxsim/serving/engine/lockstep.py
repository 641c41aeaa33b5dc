"""The data-parallel ranks of a MoE model, which take every step together."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Memory, Part, Register
from jaxsim.serving.cluster import Pool
from jaxsim.serving.engine.batch_rows import BATCH_COLUMNS, batch_of, row_of
from jaxsim.serving.engine.clock import after_steps
from jaxsim.step import Batch

IDLE_CHECK_STEPS = 32


class Lockstep(Part):
    """A step lasts as long as the slowest rank's. A rank with nothing to do runs a dummy decode."""

    steps_run = Register(0)
    dummies_only = Register(False)
    tokens = Register(0)  # Over the ranks, with a dummy's.
    most_tokens = Register(0)
    sequences = Register(0)

    def __init__(self, bank: Bank, pool: Pool) -> None:
        super().__init__(bank.machine)
        self.pool = pool
        self.batches = Memory(self.machine, jnp.zeros((pool.padded.ranks, BATCH_COLUMNS)))

    @property
    def may_sleep(self) -> Array:
        """The ranks ask one another whether all are idle only every so often."""
        return self.steps_run % IDLE_CHECK_STEPS == 0

    def begin(self) -> None:
        self.tokens = self.most_tokens = self.sequences = 0

    def add(self, rank: Array, batch: Batch) -> None:
        sequences = batch.decodes + batch.chunks
        batch = batch._replace(decodes=jnp.where(sequences > 0, batch.decodes, 1))
        self.batches[rank] = row_of(batch)
        self.sequences += sequences
        self.tokens += batch.decodes + batch.prefill_tokens
        self.most_tokens = jnp.maximum(self.most_tokens, batch.decodes + batch.prefill_tokens)

    def slowest(self, steps: Array) -> tuple[Batch, Array]:
        """The batch that sets the pace, and for how many of `steps` it does."""
        cost, scheduler, ranks = self.pool.cost, self.pool.scheduler, self.pool.ranks
        in_graphs, graph_tokens = scheduler.has_graph(self.most_tokens), scheduler.padded_tokens(self.most_tokens)

        def padded(rank: Array) -> Batch:
            batch = batch_of(self.batches[rank], in_lockstep=True)
            return batch._replace(
                padded_tokens=jnp.where(in_graphs, graph_tokens, batch.decodes + batch.prefill_tokens),
                group_tokens=jnp.where(in_graphs, ranks * graph_tokens, self.tokens),
            )

        def compare(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            rank, _, leader_s, leader_growth_s, steps = carry
            batch = padded(rank)
            first_s = cost.step_s(batch)
            growth_s = cost.step_s(after_steps(batch, 1)) - first_s
            lead_s, gain_s = first_s - leader_s, growth_s - leader_growth_s
            is_ahead = (lead_s > 0) | ((lead_s == 0) & (gain_s > 0))
            # The run ends before the one that is behind catches up.
            catches_up = (rank > 0) & (lead_s * gain_s < 0) & (-lead_s / gain_s < steps - 1)
            steps = jnp.where(catches_up, 1 + (-lead_s / gain_s).astype(jnp.int64), steps)
            best = (jnp.where(is_ahead, *pair) for pair in zip((rank, first_s, growth_s), carry[1:4], strict=True))
            return rank + 1, *best, steps

        start: tuple[Array, ...] = jnp.int64(0), jnp.int64(0), jnp.float64(-jnp.inf), jnp.float64(0), steps
        _, leader, _, _, steps = self.machine.repeat(lambda carry: carry[0] < ranks, compare, start)
        # Those that would sleep if nothing were in flight only wait for it.
        self.dummies_only = self.sequences == 0
        waits = self.dummies_only & self.may_sleep
        to_check = jnp.where(waits, 1, IDLE_CHECK_STEPS - self.steps_run % IDLE_CHECK_STEPS)
        batch = jax.tree.map(lambda size: jnp.where(waits, 0, size), padded(leader))
        return batch, jnp.where(self.dummies_only, jnp.minimum(steps, to_check), steps)

    def ran(self, steps: Array) -> None:
        self.steps_run += jnp.where(self.dummies_only & self.may_sleep, 0, steps)
