"""Doubly linked lists of small integers."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop.bank import Bank
from jaxsim.event_loop.machine import Memory


class Links:
    """A ring for each copy in a bank, which `end` closes. Each of 0 .. capacity - 1 is in at most one."""

    def __init__(self, bank: Bank, capacity: int) -> None:
        self.bank, self.capacity = bank, capacity
        self.before = Memory(bank.machine, jnp.arange(capacity + bank.size, dtype=jnp.int32))
        self.after = Memory(bank.machine, jnp.arange(capacity + bank.size, dtype=jnp.int32))

    @property
    def end(self) -> Array:
        return self.capacity + self.bank.index

    def first(self) -> Array:
        return self.after[self.end]

    def append(self, item: Array) -> None:
        self.insert(item, self.end)

    def insert(self, item: Array, follower: Array) -> None:
        last = self.before[follower]
        self.before[item], self.before[follower] = last, item
        self.after[item], self.after[last] = follower, item

    def remove(self, item: Array) -> Array:
        """Returns what followed the item."""
        before, after = self.before[item], self.after[item]
        self.after[before], self.before[after] = after, before
        return after
