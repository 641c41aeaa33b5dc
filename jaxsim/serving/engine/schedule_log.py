"""The record of a run that its derivative is computed from."""

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.event_loop import Machine, Memory, Part, Register
from jaxsim.step import Batch


class Event(IntEnum):
    """What happens once to each request. Event `3 * request + kind` is that request's."""

    ADMITTED = 0
    FIRST_TOKEN = 1
    FINISHED = 2


class Turn(NamedTuple):
    """One or more steps of the same requests. Contexts are those of the middle step."""

    steps: Int[Array, "*turns"]
    decodes: Int[Array, "*turns"]
    context_mean: Int[Array, "*turns"]
    context_max: Int[Array, "*turns"]
    window_mean: Int[Array, "*turns"]
    chunks: Int[Array, "*turns"]
    prefill_tokens: Int[Array, "*turns"]
    blocked: Int[Array, "*turns"]  # Whether a request was waiting for a slot or for blocks.
    events_before: Int[Array, "*turns"]


class ScheduleLog(NamedTuple):
    """Rows past the counts are zero."""

    turn_count: Int[Array, ""]
    turns: Int[Array, "rows 9"]  # A `Turn`.
    turn_times_s: Float[Array, "rows 2"]  # The mean step, and `Batch.chunk_s`.
    chunk_count: Int[Array, ""]
    chunks: Int[Array, "rows 3"]  # Turn, tokens and cached tokens.
    event_count: Int[Array, ""]
    events: Int[Array, " 3*n"]  # In the order that they happened.
    event_turns: Int[Array, "n 3"]  # The turns that came before each.
    opens_step: Int[Array, " n"]  # Whether the request's first chunk was the first in its step.
    sent_after: Int[Array, " n"]  # The last request to be answered before it was sent.


class Recorder(Part):
    """With no rows it only counts, as it does once they are full."""

    turn_count = Register(0)
    chunk_count = Register(0)
    event_count = Register(0)

    def __init__(self, machine: Machine, requests: int, rows: int) -> None:
        super().__init__(machine)
        shapes = {
            "turns": (rows, len(Turn._fields)),
            "turn_times_s": (rows, 2),
            "chunks": (rows, 3),
            "events": (3 * requests,),
            "event_turns": (3 * requests,),
            "opens_step": (requests,),
            "sent_after": (requests,),
        }
        self.tables = {
            name: Memory(machine, jnp.zeros(shape, jnp.float32 if name.endswith("_s") else jnp.int32))
            for name, shape in shapes.items()
            if rows
        }

    @property
    def rows_needed(self) -> Array:
        return jnp.maximum(self.turn_count, self.chunk_count)

    def turn(self, middle: Batch, steps: Array, mean_step_s: Array, blocked: Array) -> None:
        sums = jnp.array([middle.context_sum, middle.window_sum])
        context_mean, window_mean = jnp.round(sums / jnp.maximum(middle.decodes, 1)).astype(int)
        sizes = middle.decodes, context_mean, middle.context_max, window_mean, middle.chunks, middle.prefill_tokens
        self._write("turns", self.turn_count, jnp.stack(Turn(steps, *sizes, blocked, self.event_count)))
        self._write("turn_times_s", self.turn_count, jnp.stack([mean_step_s, middle.chunk_s]))
        self.count_turn(steps)

    def count_turn(self, steps: Array) -> None:
        self.turn_count += steps > 0

    def chunk(self, tokens: Array, cached: Array) -> None:
        self._write("chunks", self.chunk_count, jnp.stack([self.turn_count, tokens, cached]))
        self.chunk_count += 1

    def event(self, kind: Event, request: Array) -> None:
        event = 3 * request + int(kind)
        self._write("events", self.event_count, event)
        self._write("event_turns", event, self.turn_count)
        self.event_count += 1

    def admitted(self, request: Array, opens_step: Array) -> None:
        self.event(Event.ADMITTED, request)
        self._write("opens_step", request, opens_step)

    def sent(self, request: Array, last_answered: Array) -> None:
        self._write("sent_after", request, last_answered)

    def result(self) -> ScheduleLog | None:
        if not self.tables:
            return None
        tables = {name: table.array for name, table in self.tables.items()}
        tables["event_turns"] = tables["event_turns"].reshape(-1, 3)
        return ScheduleLog(
            turn_count=self.turn_count,
            chunk_count=self.chunk_count,
            event_count=self.event_count,
            **tables,
        )

    def _write(self, table: str, index: Array, row: ArrayLike) -> None:
        if self.tables:
            self.tables[table][index] = row
