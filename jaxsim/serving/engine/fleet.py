"""The engines of one pool, behind their router."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxsim.event_loop import Machine, Mailbox, Memory, Part, Register, Tournament, precedes
from jaxsim.serving.cluster import Pool
from jaxsim.serving.engine.clients import Clients
from jaxsim.serving.engine.engine import Engine, Outside
from jaxsim.serving.engine.planner import Pull
from jaxsim.serving.engine.prefix_router import PrefixRouter
from jaxsim.serving.engine.router import Loads, RoundRobin
from jaxsim.workload import Workload


class Fleet(Part):
    """Engines take their turns in order of time, and at one time in order of number."""

    soonest = Register(0)
    soonest_s = Register(jnp.inf)

    def __init__(
        self,
        machine: Machine,
        pool: Pool,
        workload: Workload,
        answer: Callable[[Array, Array], None],
        is_watched: Bool[Array, ""] | bool,
        *,
        holds_kv: bool = False,
        pull: Pull | None = None,
        log_rows: int | None = None,
    ) -> None:
        super().__init__(machine)
        self.pool, self.agenda, self.rank = pool, None, None
        self.router: Loads | RoundRobin | None = None
        if pool.most_ranks > 1:
            self.router = (RoundRobin if pool.router.policy == "round-robin" else Loads)(machine, pool)
            self.rank = Memory(machine, jnp.zeros(len(workload), jnp.int16))
        tree, self.by_prefix = workload.prefixes if pool.scheduler.enable_prefix_caching else None, None
        if pool.router.policy == "prefix-aware" and isinstance(self.router, Loads) and tree is not None:
            self.by_prefix = PrefixRouter(machine, pool, self.router, tree)
        if (size := pool.padded.engines) > 1:
            self.agenda = Tournament(Memory(machine, jnp.full((2 * size, 2), jnp.inf)), size, pool.engines, _earlier)
        outside = Outside(answer, self._report, is_watched | isinstance(self.router, Loads), holds_kv, pull)
        self.engine = Engine(machine, pool, workload, outside, log_rows)
        self.clock, self.replica = self.engine.clock, self.engine.replica

    @property
    def next_s(self) -> Array:
        return self.clock.planned_s if self.agenda is None else self.soonest_s

    def rank_of(self, request: Array) -> Array:
        return jnp.int64(0) if self.rank is None else self.rank[request]

    def dispatch(self, request: Array, now_s: Array) -> None:
        """Route a request, which then passes its rank's front end."""
        replica, cost, rank = self.replica, self.pool.cost, self._route(request, now_s)
        self._select(rank)
        replica.assigned += 1
        tokenising_s = cost.front_end_token_s * replica.prompt_tokens(request)
        replica.tokeniser_free_s = jnp.maximum(replica.tokeniser_free_s, now_s) + tokenising_s
        self._post(replica.arrivals, request, replica.tokeniser_free_s + cost.front_end_s)

    def release_at(self, request: Array, pulled_s: Array) -> None:
        assert self.replica.transfers is not None
        self._select(self.rank_of(request))
        self._post(self.replica.transfers, request, pulled_s)

    def take_turn(self, clients: Clients) -> None:
        """The soonest engine completes its run, and plans unless a client first sends in answer to that."""
        now_s = self.next_s
        self._select(self.soonest * self.pool.ranks)
        self.engine.complete()
        self.machine.when((self.clock.planned_s <= now_s) & (clients.next_s > now_s))(self.engine.plan)
        self._reschedule()

    def _route(self, request: Array, now_s: Array) -> Array:
        router = self.router
        if router is None or self.rank is None:
            return jnp.int64(0)

        def cached_tokens(rank: Array) -> Array:
            self._select(rank)
            return self.engine.cached_tokens(request, now_s)

        rank = router.choose(now_s) if self.by_prefix is None else self.by_prefix.choose(request, now_s, cached_tokens)
        if isinstance(router, Loads):
            router.dispatched(rank)
        self.rank[request] = rank
        return rank

    def _select(self, rank: Array) -> None:
        self.engine.bank.select(rank // self.pool.ranks if self.pool.is_lockstep else rank)
        self.engine.select_rank(rank)

    def _post(self, mailbox: Mailbox, request: Array, due_s: Array) -> None:
        mailbox.post(request, due_s)
        self.clock.notice(self.engine.next_mail_s)
        self._reschedule()

    def _reschedule(self) -> None:
        if self.agenda is not None:
            engine = self.engine.bank.index
            self.soonest_s, self.soonest = self.agenda.enter(engine, jnp.stack([self.clock.planned_s, engine]))

    def _report(self, now_s: Array) -> None:
        if isinstance(self.router, Loads):
            self.router.report(self.replica.bank.index, self.replica.score, now_s)


def _earlier(one: Array, other: Array) -> Array:
    return jnp.where(precedes(one, other), one, other)
