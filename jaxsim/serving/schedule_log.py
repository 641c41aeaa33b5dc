"""The record of a run that its derivative is computed from."""

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.kernel import Machine, Memory, Part, Register
from jaxsim.step.batch import Batch


class Event(IntEnum):
    ADMITTED = 1
    PREFILLED = 2
    PREEMPTED = 3
    FINISHED = 4


class ScheduleLog(NamedTuple):
    turns: Float[Array, "rows 11"]
    chunks: Int[Array, "rows 3"]
    events: Int[Array, "rows 3"]


class Table(Part):
    """Rows in the order they were added. Past its capacity it only counts them."""

    length = Register(0)

    def __init__(self, machine: Machine, rows: int, columns: int, dtype: type) -> None:
        super().__init__(machine)
        self.rows = Memory(machine, jnp.zeros((rows, columns), dtype)) if rows else None

    def add(self, *values: ArrayLike) -> None:
        if self.rows is not None:
            self.rows[self.length] = jnp.stack([jnp.asarray(value, self.rows.array.dtype) for value in values])
        self.length += 1


class Recorder:
    def __init__(self, machine: Machine, rows: int) -> None:
        self.turns = Table(machine, rows, 11, jnp.float64)
        self.chunks = Table(machine, rows, 3, jnp.int32)
        self.events = Table(machine, rows, 3, jnp.int32)

    def turn(self, batch, steps, start_s, end_s, blocked) -> None:
        self.turns.add(*batch, steps, start_s, end_s, blocked)

    def chunk(self, tokens, cached) -> None:
        self.chunks.add(self.turns.length, tokens, cached)

    def event(self, kind, request) -> None:
        self.events.add(self.turns.length, kind, request)

    def result(self):
        if self.turns.rows is None:
            return None
        return ScheduleLog(self.turns.rows.array, self.chunks.rows.array, self.events.rows.array)
