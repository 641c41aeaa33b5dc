"""The running list and the waiting queue."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Links, Part, Register


class RequestList(Part):
    """The requests in the engine, in order of arrival: first the running ones, then from `head` the waiting ones.

    One linked list serves both, because FCFS admits the first waiting request and preempts the last running one.
    """

    running = Register(0)
    waiting = Register(0)
    head = Register(0)

    def __init__(self, bank: Bank, capacity: int) -> None:
        super().__init__(bank.machine)
        self.links = Links(bank, capacity)

    def append(self, request: Array) -> None:
        self.links.append(request)
        self.head = jnp.where(self.waiting == 0, request, self.head)
        self.waiting += 1

    def admit_head(self) -> None:
        self.head = self.links.after[self.head]
        self.running += 1
        self.waiting -= 1

    def set_head_aside(self) -> None:
        self.head = self.links.remove(self.head)
        self.waiting -= 1

    def admit_from_aside(self, request: Array) -> None:
        self.links.insert(request, self.head)
        self.running += 1

    def last_running(self) -> Array:
        return self.links.before[self.head]

    def requeue(self, last_running: Array) -> None:
        self.head = last_running
        self.running -= 1
        self.waiting += 1

    def remove(self, request: Array) -> None:
        self.links.remove(request)
        self.running -= 1
