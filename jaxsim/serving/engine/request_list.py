"""The running list and the waiting queue."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.kernel import Links, Machine, Part, Register


class RequestList(Part):
    """The requests in the engine, in order of arrival: first the running ones, then from `head` the waiting ones.

    One linked list serves both, because FCFS admits the first waiting request and preempts the last running one.
    """

    running = Register(0)
    waiting = Register(0)
    head = Register(0)

    def __init__(self, machine: Machine, capacity: int) -> None:
        super().__init__(machine)
        self.links = Links(machine, capacity)
        self.head = self.links.end

    def append(self, request: Array) -> None:
        self.links.append(request)
        self.head = jnp.where(self.waiting == 0, request, self.head)
        self.waiting += 1

    def admit_head(self) -> None:
        self.head = self.links.after[self.head]
        self.running += 1
        self.waiting -= 1

    def last_running(self) -> Array:
        return self.links.before[self.head]

    def requeue(self, last_running: Array) -> None:
        self.head = last_running
        self.running -= 1
        self.waiting += 1

    def remove(self, request: Array) -> None:
        self.links.remove(request)
        self.running -= 1
