"""Queues of small integers, each with the time at which it falls due."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop.machine import Machine, Memory, Part, Register


class Envelopes:
    """For each item, the one behind it and when that is due. Mailboxes can share them if no item is in two at once."""

    def __init__(self, machine: Machine, capacity: int) -> None:
        self.machine = machine
        self.follower = Memory(machine, jnp.zeros(capacity, jnp.int32))
        self.follower_due = Memory(machine, jnp.zeros(capacity))


class Mailbox(Part):
    """First in, first out: nothing falls due before what was posted earlier."""

    first = Register(0)
    last = Register(0)
    next_due = Register(jnp.inf)
    last_due = Register(-jnp.inf)

    def __init__(self, envelopes: Envelopes) -> None:
        super().__init__(envelopes.machine)
        self.envelopes = envelopes

    @property
    def is_empty(self) -> Array:
        return self.next_due == jnp.inf

    def post(self, item: Array, due: Array) -> None:
        due, is_empty = jnp.maximum(due, self.last_due), self.is_empty
        ahead = jnp.where(is_empty, item, self.last)  # The last item's own envelope is never read.
        self.envelopes.follower[ahead], self.envelopes.follower_due[ahead] = item, due
        self.first, self.next_due = jnp.where(is_empty, item, self.first), jnp.minimum(due, self.next_due)
        self.last, self.last_due = item, due

    def take(self) -> Array:
        item = self.first
        self.first = self.envelopes.follower[item]
        self.next_due = jnp.where(item == self.last, jnp.inf, self.envelopes.follower_due[item])
        return item

    def collect(self, until: Array, receive: Callable[[Array], None]) -> None:
        self.machine.loop(lambda: (self.next_due <= until) & ~self.is_empty)(lambda: receive(self.take()))
