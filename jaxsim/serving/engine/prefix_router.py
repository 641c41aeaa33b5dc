"""Routing to the rank with the fewest uncached prompt tokens plus a weight times load."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Machine, Memory, precedes
from jaxsim.serving.cluster import MAX_RANKS, Pool
from jaxsim.serving.engine.router import Loads
from jaxsim.workload import PrefixTree

_END, _UNLISTED = -1, -2


class _Search(NamedTuple):
    node: Array
    most_tokens: Array  # That a rank can have cached, if it holds nothing deeper.
    rank: Array
    following: Array
    best: tuple[Array, Array]  # Load less cached tokens, and the rank.


class PrefixRouter:
    """Each node of the prefix tree lists the ranks that were ever sent it, so that few ranks need to be asked.

    The search starts from the least loaded rank, climbs from the request's deepest node, and stops at the first node
    that is too shallow for any rank to do better.
    """

    def __init__(self, machine: Machine, pool: Pool, loads: Loads, tree: PrefixTree) -> None:
        self.machine, self.pool, self.loads, self.tree = machine, pool, loads, tree
        self.first_holder = Memory(machine, jnp.full(len(tree.parent), _END, jnp.int16))
        self.next_holder = Memory(machine, jnp.full(len(tree.parent) * pool.most_ranks, _UNLISTED, jnp.int16))

    def choose(self, request: Array, now_s: Array, cached_tokens: Callable[[Array], Array]) -> Array:
        least_loaded, leaf = self.loads.choose(now_s), self.machine.read(self.tree.leaf, request)
        least_tokens = self._load_tokens(least_loaded)

        def advance(search: _Search) -> _Search:
            node, most_tokens, rank, following, best = search
            load_tokens = self._load_tokens(jnp.maximum(rank, 0))
            may_win = (rank >= 0) & precedes((load_tokens - most_tokens, rank), best)
            tokens = self.machine.value_if(may_win, lambda: load_tokens - cached_tokens(rank), jnp.float64(jnp.inf))
            wins = may_win & precedes((tokens, rank), best)
            best = jnp.where(wins, tokens, best[0]), jnp.where(wins, rank, best[1])
            node = jnp.where(following >= 0, node, self.machine.read(self.tree.parent, node))
            after = self.next_holder[self._row(node, jnp.maximum(following, 0))]
            return _Search(
                node, self._tokens(node), following, jnp.where(following >= 0, after, self.first_holder[node]), best
            )

        def is_open(search: _Search) -> Array:
            return (search.node > 0) & precedes((least_tokens - search.most_tokens, least_loaded), search.best)

        start = _Search(
            leaf, self._tokens(leaf), least_loaded, self.first_holder[leaf], (jnp.float64(jnp.inf), least_loaded)
        )
        rank = self.machine.repeat(is_open, advance, start).best[1]
        self._list(rank, leaf)
        return rank

    def _list(self, rank: Array, leaf: Array) -> None:
        def climb(node: Array) -> Array:
            row, first = self._row(node, rank), self.first_holder[node]
            is_new = self.next_holder[row] == _UNLISTED

            @self.machine.when(is_new)
            def _() -> None:
                self.next_holder[row], self.first_holder[node] = first, rank

            return jnp.where(is_new, self.machine.read(self.tree.parent, node), 0)

        self.machine.repeat(lambda node: node > 0, climb, leaf)

    def _row(self, node: Array, rank: Array) -> Array:
        return node * self.pool.most_ranks + rank

    def _tokens(self, node: Array) -> Array:
        scheduler = self.pool.scheduler
        return scheduler.full_blocks(self.machine.read(self.tree.end_tokens, node)) * scheduler.block_size

    def _load_tokens(self, rank: Array) -> Array:
        return self.pool.router.load_weight_tokens * (self.loads.known[rank] // MAX_RANKS)
