"""A doubly linked list of small integers."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.kernel.machine import Machine, Memory


class Links:
    """Holds each of 0 .. capacity - 1 at most once, in a ring that `end` closes."""

    def __init__(self, machine: Machine, capacity: int) -> None:
        self.end = capacity
        self.before = Memory(machine, jnp.full(capacity + 1, capacity, jnp.int32))
        self.after = Memory(machine, jnp.full(capacity + 1, capacity, jnp.int32))

    def first(self) -> Array:
        return self.after[self.end]

    def append(self, item: Array) -> None:
        last = self.before[self.end]
        self.before[item], self.before[self.end] = last, item
        self.after[item], self.after[last] = self.end, item

    def remove(self, item: Array) -> Array:
        """Returns what followed the item."""
        before, after = self.before[item], self.after[item]
        self.after[before], self.before[after] = after, before
        return after
