"""The event loop of a whole cluster: the clients, and one pool or a prefill pool and a decode pool."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsim.event_loop import Machine
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.engine.census import Steps
from jaxsim.serving.engine.clients import Clients
from jaxsim.serving.engine.fleet import Fleet
from jaxsim.serving.engine.schedule_log import ScheduleLog
from jaxsim.serving.engine.token_gaps import TokenGaps
from jaxsim.serving.engine.transfers import Transfers
from jaxsim.workload import Workload


class PoolUse(NamedTuple):
    """Arrays by rank are as long as the pool's room."""

    rank: Int[Array, " n"] | None  # None with one rank.
    busy_s: Float[Array, " ranks"]  # In steps, dummies included; in a pipeline, the mean over its stages.
    peak_blocks: Int[Array, " ranks"]
    free_blocks: Int[Array, " ranks"]  # At the end.


class Run(NamedTuple):
    """What the engines saw. Requests are in the order sent, and the entries of those not served mean nothing."""

    sent_s: Float[Array, " n"]
    scheduled_s: Float[Array, " n"]  # The start of its first step.
    prefilled_s: Float[Array, " n"] | None  # The end of its last step in a prefill pool.
    first_token_s: Float[Array, " n"]
    finish_s: Float[Array, " n"]
    cached_tokens: Int[Array, " n"]
    preemptions: Int[Array, " n"]
    load: Int[Array, "2*n 3"]  # Its rank's running, waiting and used blocks, at each request's first and last token.
    pools: tuple[PoolUse, ...]
    largest_batch: Int[Array, " 2"]  # Tokens, sequences.
    gaps: TokenGaps
    log_rows: Int[Array, ""]  # The rows that a whole log needs.
    log: ScheduleLog | None
    steps: tuple[Steps, ...]  # For each pool, unless the cluster is one engine.
    transfers: Float[Array, "#sources #destinations 2"] | None  # How many, and their tokens.


def run_cluster(
    machine: Machine,
    cluster: Cluster,
    workload: Workload,
    count: Int[Array, ""],
    served: Bool[Array, " n"],
    *,
    log_rows: int,
) -> Run:
    """Serve those of the first `count` requests that are marked `served`. They must be in order of arrival."""
    clients, transfers = Clients(machine, workload, count, served), None
    if cluster.transfer is None:
        rows = log_rows if cluster.is_one_engine else None
        fleets = [Fleet(machine, cluster.pools[0], workload, clients.answered, clients.closed_loop, log_rows=rows)]
    else:
        transfers = Transfers(machine, cluster.transfer, *(pool.most_ranks for pool in cluster.pools))
        fleets = _disaggregated(machine, cluster, workload, clients, transfers)
    first, last = fleets[0], fleets[-1]

    def next_turn_s() -> Array:
        return jnp.minimum(first.next_s, last.next_s)

    def dispatch(request: Array, sent_s: Array) -> None:
        first.engine.records.log.sent(request, clients.last_answered)
        first.dispatch(request, sent_s)

    @machine.loop(lambda: jnp.minimum(clients.next_s, next_turn_s()) < jnp.inf)
    def _() -> None:
        clients.send(next_turn_s, dispatch)
        if first is last and first.agenda is None:
            # With one engine to choose from, the branches can go. XLA spends a quarter of the time on them.
            first.engine.complete()
            clients.send(next_turn_s, dispatch)
            return first.engine.plan()
        if first is last:
            return first.take_turn(clients)
        is_firsts = first.next_s <= last.next_s
        machine.when(is_firsts)(lambda: first.take_turn(clients))
        return machine.when(~is_firsts)(lambda: last.take_turn(clients))

    records = [fleet.engine.records for fleet in fleets]
    return Run(
        sent_s=clients.sent_s.array,
        scheduled_s=first.replica.scheduled_s.array,
        prefilled_s=None if first is last else first.replica.last_token_s.array,
        first_token_s=last.replica.first_token_s.array,
        finish_s=last.replica.last_token_s.array,
        cached_tokens=first.replica.cached_tokens.array,
        preemptions=last.replica.preemptions.array,
        load=last.replica.load.array,
        pools=tuple(map(_use_of, fleets)),
        largest_batch=jnp.array([[each.peak_tokens, each.peak_sequences] for each in records]).max(axis=0),
        gaps=records[-1].gaps.result(),
        log_rows=records[0].log.rows_needed,
        log=records[0].log.result(),
        steps=tuple(each.census.result() for each in records if each.census is not None),
        transfers=None if transfers is None else transfers.result(),
    )


def _disaggregated(
    machine: Machine, cluster: Cluster, workload: Workload, clients: Clients, transfers: Transfers
) -> list[Fleet]:
    """A proxy asks the prefill pool for one token, discards it, and sends the request on to the decode pool."""

    def pull(request: Array, tokens: Array) -> Array:
        landed_s = transfers.pull(prefill.rank_of(request), decode.replica.bank.index, tokens, decode.clock.planned_s)
        prefill.release_at(request, landed_s)
        return landed_s

    decode = Fleet(machine, cluster.pools[1], workload, clients.answered, is_watched=True, pull=pull)
    one_token = replace(workload, output_tokens=jnp.ones_like(workload.output_tokens))
    prefill = Fleet(machine, cluster.pools[0], one_token, decode.dispatch, is_watched=True, holds_kv=True)
    return [prefill, decode]


def _use_of(fleet: Fleet) -> PoolUse:
    replica, engine_of_rank = fleet.replica, jnp.arange(fleet.pool.most_ranks) // fleet.pool.ranks
    return PoolUse(
        rank=None if fleet.rank is None else fleet.rank.array,
        busy_s=fleet.engine.bank.values(fleet.clock, "busy_s").at[engine_of_rank].get(mode="clip"),
        peak_blocks=replica.kv.whole_blocks(replica.bank.values(replica, "peak_blocks")),
        free_blocks=replica.kv.whole_blocks(replica.bank.values(replica.kv, "free")),
    )
