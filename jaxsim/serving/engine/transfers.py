"""Pulling prompts' KV from the prefill pool to the decode pool."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.event_loop import Machine, Memory
from jaxsim.serving.cluster import KvTransfer


class Transfers:
    """Each rank's links carry one transfer at a time, in the order asked. A transfer ends when both sides are done."""

    def __init__(self, machine: Machine, transfer: KvTransfer, sources: int, destinations: int) -> None:
        self.machine, table = machine, transfer.table()
        self.shape, self.table = table.shape[:2], table.reshape(-1, 3)
        self.source_free_s = Memory(machine, jnp.full(sources, -jnp.inf))
        self.destination_free_s = Memory(machine, jnp.full(destinations, -jnp.inf))
        self.traffic = Memory(machine, jnp.zeros((len(self.table), 2)))

    def pull(self, source: Array, destination: Array, tokens: Array, now_s: Array) -> Array:
        """When the KV has landed."""
        pair = jnp.minimum(source, self.shape[0] - 1) * self.shape[1] + jnp.minimum(destination, self.shape[1] - 1)
        latency_s, source_s_per_token, destination_s_per_token = self.machine.read(self.table, pair)
        sent_s = jnp.maximum(self.source_free_s[source], now_s) + tokens * source_s_per_token
        received_s = jnp.maximum(self.destination_free_s[destination], now_s) + tokens * destination_s_per_token
        self.source_free_s[source], self.destination_free_s[destination] = sent_s, received_s
        self.traffic[pair] += jnp.stack([1, tokens])
        return jnp.maximum(sent_s, received_s) + latency_s

    def result(self) -> Float[Array, "sources destinations 2"]:
        """The transfers between each pair, and their tokens."""
        return self.traffic.array.reshape(*self.shape, 2)
