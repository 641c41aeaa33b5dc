"""The load generator, which plays the part of `vllm bench serve`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxsim.event_loop import Machine, Memory, Part, Register
from jaxsim.workload import Workload


class Clients(Part):
    """Sends each request at its arrival time or, in a closed loop, once fewer than `max_concurrency` are outstanding.

    Args:
        machine: The program that it is part of.
        workload: The requests, in order of arrival.
        count: How many of them to send. The rest are padding.
        served: Which of them can be served. The others fail as they are sent.
    """

    sent = Register(0)
    next_arrival_s = Register(0.0)
    spare_concurrency = Register(0)  # How many more requests may be outstanding.
    answered_s = Register(-jnp.inf)
    last_answered = Register(0)

    def __init__(self, machine: Machine, workload: Workload, count: Int[Array, ""], served: Bool[Array, " n"]) -> None:
        super().__init__(machine)
        self.arrival_s, self.count, self.served = jnp.asarray(workload.arrival_s), count, served
        self.closed_loop = jnp.asarray(workload.max_concurrency) > 0
        self.spare_concurrency = jnp.where(self.closed_loop, workload.max_concurrency, count + 1)
        self.next_arrival_s = self.arrival_s[0]
        self.sent_s = Memory(machine, self.arrival_s)

    @property
    def next_s(self) -> Array:
        """When the next request goes out. It is infinite if none is left, or if another must be answered first."""
        can_send = (self.sent < self.count) & (self.spare_concurrency > 0)
        return jnp.where(can_send, jnp.maximum(self.next_arrival_s, self.answered_s), jnp.inf)

    def answered(self, request: Array, now_s: Array) -> None:
        self.spare_concurrency += 1
        self.last_answered, self.answered_s = request, now_s

    @jax.named_scope("send")
    def send(self, until_s: Callable[[], Array], receive: Callable[[Array, Array], None]) -> None:
        """Pass each request that is due by `until_s()` to `receive`, with its time. Each may lower that limit."""

        @self.machine.loop(lambda: (self.next_s <= until_s()) & (self.next_s < jnp.inf))
        def _() -> None:
            request, sent_s = self.sent, self.next_s
            self.sent_s[request] = sent_s
            self.sent += 1
            self.next_arrival_s = self.machine.read(self.arrival_s, self.sent)

            @self.machine.when(self.machine.read(self.served, request))
            def _() -> None:
                self.spare_concurrency -= 1
                receive(request, sent_s)
