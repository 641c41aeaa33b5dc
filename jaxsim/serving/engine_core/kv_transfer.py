"""Disaggregated serving: a prefill pool, a decode pool, and the links over which KV is pulled between them."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.event_loop import Machine, Memory
from jaxsim.serving.cluster import Cluster, KvTransfer
from jaxsim.serving.engine_core.clients import Clients
from jaxsim.serving.engine_core.core import Role
from jaxsim.serving.engine_core.pool_state import PoolState
from jaxsim.serving.engine_core.recorder import Recording
from jaxsim.workload import Workload


class TransferTotals(NamedTuple):
    transfers: Float[Array, ""]
    tokens: Float[Array, ""]


class KvLinks:
    """Each rank's links carry one transfer at a time, in the order asked. A transfer ends when both sides are done."""

    def __init__(self, machine: Machine, transfer: KvTransfer, sources: int, destinations: int) -> None:
        self.transfer = transfer
        self.source_free_s = Memory(machine, jnp.full(sources, -jnp.inf))
        self.destination_free_s = Memory(machine, jnp.full(destinations, -jnp.inf))
        # A memory, since every branch of the loop would have to carry registers.
        self.totals = Memory(machine, jnp.zeros((1, len(TransferTotals._fields))))

    def pull(self, source: Array, destination: Array, tokens: Array, now_s: Array) -> Array:
        """Start a transfer between two ranks, and return when it ends."""
        transfer = self.transfer
        sent_s = jnp.maximum(self.source_free_s[source], now_s) + tokens * transfer.source_s_per_token
        received_s = (
            jnp.maximum(self.destination_free_s[destination], now_s) + tokens * transfer.destination_s_per_token
        )
        self.source_free_s[source], self.destination_free_s[destination] = sent_s, received_s
        self.totals[0] += jnp.stack([1, tokens])
        return jnp.maximum(sent_s, received_s) + transfer.latency_s

    def result(self) -> TransferTotals:
        return TransferTotals(*self.totals.array[0])


def disaggregated_pools(
    machine: Machine, cluster: Cluster, workload: Workload, clients: Clients, links: KvLinks, recording: Recording
) -> list[PoolState]:
    """The prefill pool and the decode pool, joined as by vLLM's proxy.

    The proxy asks the prefill pool for one token, discards it, and sends the request on to the decode pool.
    """

    def pull(request: Array, tokens: Array) -> Array:
        pulled_s = links.pull(prefill.rank_of(request), decode.rank.bank.index, tokens, decode.clock.planned_s)
        prefill.release_at(request, pulled_s)
        return pulled_s

    prefill_pool, decode_pool = cluster.pools
    decoding = Role(clients.answered, is_finish_observed=True, pull=pull)
    decode = PoolState(machine, decode_pool, workload, decoding, recording)
    one_token = replace(workload, output_tokens=jnp.ones_like(workload.output_tokens))
    prefilling = Role(decode.receive, is_finish_observed=True, prefills_only=True)
    prefill = PoolState(machine, prefill_pool, one_token, prefilling, recording)
    return [prefill, decode]
