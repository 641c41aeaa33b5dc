"""What the engines note for statistics and derivatives, beyond each request's own times."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Part, Register
from jaxsim.serving.cluster import Pool
from jaxsim.serving.engine.batch_rows import BATCH_COLUMNS, batch_of, row_of
from jaxsim.serving.engine.census import Census
from jaxsim.serving.engine.clock import Clock, after_steps
from jaxsim.serving.engine.schedule_log import Recorder
from jaxsim.serving.engine.token_gaps import GapCounter
from jaxsim.step import Batch


class Records(Part):
    """One engine alone can keep a log of its whole schedule. Any other pool keeps a census of its steps."""

    peak_tokens = Register(0)
    peak_sequences = Register(0)

    def __init__(self, engines: Bank, pool: Pool, requests: int, log_rows: int | None) -> None:
        super().__init__(machine := engines.machine)
        self.is_lockstep = pool.is_lockstep
        self.gaps, self.log = GapCounter(machine), Recorder(machine, requests, log_rows or 0)
        self.census = Census(machine) if log_rows is None else None
        self.open_run = None if log_rows == 0 else engines.memory(jnp.zeros((1, BATCH_COLUMNS + 2)))

    def planned(self, batch: Batch) -> None:
        self.peak_tokens = jnp.maximum(self.peak_tokens, batch.decodes + batch.prefill_tokens)
        self.peak_sequences = jnp.maximum(self.peak_sequences, batch.decodes + batch.chunks)

    def chunk(self, tokens: Array, cached: Array, chunk_s: Array) -> None:
        self.log.chunk(tokens, cached)
        if self.census is not None:
            self.census.add_chunk(cached, chunk_s)

    def opened(self, batch: Batch, requests: Array, blocked: Array) -> None:
        if self.open_run is not None:
            self.open_run[0] = jnp.append(row_of(batch), jnp.stack([requests, blocked]))

    def ended(self, clock: Clock) -> None:
        if self.open_run is None:
            return self.log.count_turn(clock.steps)
        row = self.open_run[0]
        middle = after_steps(batch_of(row[:-2], self.is_lockstep), clock.steps >> 1)
        if self.census is None:
            return self.log.turn(middle, clock.steps, clock.mean_step_s, row[-1].astype(int))
        return self.census.add(middle, clock.steps * row[-2])
