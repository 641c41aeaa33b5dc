"""The load generator: sends each request at its arrival time, or as soon as a closed loop has room for it."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxsim.kernel import Machine, Memory, Part, Register
from jaxsim.workload import Workload


class Clients(Part):
    sent = Register(0)
    next_arrival_s = Register(0.0)
    places = Register(0)  # How many more requests may be outstanding.
    new_places = Register(0)  # Those of them that opened since the last call of `send`.

    def __init__(self, machine: Machine, workload: Workload, count: Int[Array, ""], served: Bool[Array, " n"]) -> None:
        super().__init__(machine)
        self.arrival_s, self.count, self.served = jnp.asarray(workload.arrival_s), count, served
        self.closed_loop = workload.max_concurrency > 0
        self.places = jnp.where(self.closed_loop, workload.max_concurrency, count + 1)
        self.next_arrival_s = self.arrival_s[0]
        self.sent_s = Memory(machine, self.arrival_s)

    @property
    def has_more(self) -> Array:
        return self.sent < self.count

    @property
    def can_send(self) -> Array:
        return self.has_more & (self.places > 0)

    def answered(self, requests: Array) -> None:
        self.places += requests
        self.new_places += requests

    def send(self, until_s: Array, receive: Callable[[Array], None]) -> None:
        """Hand over every request sent by `until_s`, which is when the latest answers came."""

        # Written so that a time that is not a number cannot stall the loop.
        @self.machine.loop(lambda: self.can_send & ~(self.next_arrival_s > until_s))
        def _() -> None:
            request = self.sent
            self.sent_s[request] = jnp.where(self.places > self.new_places, self.next_arrival_s, until_s)
            self.sent += 1
            self.next_arrival_s = self.machine.read(self.arrival_s, self.sent)

            @self.machine.when(self.machine.read(self.served, request))
            def _() -> None:
                self.places -= 1
                receive(request)

        self.new_places = 0
