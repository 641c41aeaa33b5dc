"""Choosing the rank that serves a request."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Machine, Memory, Part, Register, Tournament
from jaxsim.serving.cluster import MAX_RANKS, Pool

WAITING_WEIGHT = 4  # vLLM's score counts a waiting request as four running ones.
_NEVER = 2**62


class RoundRobin(Part):
    turn = Register(0)

    def __init__(self, machine: Machine, pool: Pool) -> None:
        super().__init__(machine)
        self.ranks = pool.engines * pool.ranks

    def choose(self, now_s: Array) -> Array:
        rank = self.turn
        self.turn = jnp.where(rank + 1 < self.ranks, rank + 1, 0)
        return rank


class Loads(Part):
    """The ranks' scores as the router knows them: at the last snapshot, with what it has dispatched since."""

    least = Register(0)  # (score, rank), so that a tie goes to the first.
    next_snapshot_s = Register(-jnp.inf)
    changed = Register(0)

    def __init__(self, machine: Machine, pool: Pool) -> None:
        super().__init__(machine)
        self.router, self.ranks, size = pool.router, pool.engines * pool.ranks, pool.most_ranks
        self.known = Tournament(Memory(machine, jnp.full(2 * size, _NEVER)), size, self.ranks, jnp.minimum)
        self.actual = Memory(machine, jnp.zeros((size, 2), jnp.int32))  # The score, and whether it is listed below.
        # Listing all at the start makes the first snapshot fill the tree.
        self.changed_list, self.changed = Memory(machine, jnp.arange(size, dtype=jnp.int32)), self.ranks

    def report(self, rank: Array, score: Array, now_s: Array) -> None:
        self._take_snapshot(now_s)
        self._set_actual(rank, score)

    def choose(self, now_s: Array) -> Array:
        self._take_snapshot(now_s)
        return self.least % MAX_RANKS

    def dispatched(self, rank: Array) -> None:
        self.least = self.known.enter(rank, self.known[rank] + WAITING_WEIGHT * MAX_RANKS)
        self.actual[rank] += jnp.array([WAITING_WEIGHT, 0])

    def _set_actual(self, rank: Array, score: Array) -> None:
        before, is_listed = self.actual[rank]

        @self.machine.when(score != before)
        def _() -> None:
            self.actual[rank] = jnp.stack([score, 1])

            @self.machine.when(is_listed == 0)
            def _() -> None:
                self.changed_list[self.changed] = rank
                self.changed += 1

    def _take_snapshot(self, now_s: Array) -> None:
        @self.machine.when(now_s >= self.next_snapshot_s)
        def _() -> None:
            @self.machine.count(self.changed)
            def _(index: Array) -> None:
                rank = self.changed_list[index]
                score = self.actual[rank][0]
                self.actual[rank] = jnp.stack([score, 0])
                self.least = self.known.enter(rank, score * MAX_RANKS + rank)

            period_s = self.router.snapshot_s
            self.changed = 0
            self.next_snapshot_s = jnp.where(period_s > 0, (jnp.floor(now_s / period_s) + 1) * period_s, -jnp.inf)
