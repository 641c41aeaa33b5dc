"""The best of a changing set of entries, in logarithmic time."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsim.event_loop.machine import Memory


class Tournament:
    """A tree in `nodes`, whose rows must start as an entry that never wins. It is only as deep as `entries` needs."""

    def __init__(self, nodes: Memory, most: int, entries: ArrayLike, better: Callable[[Array, Array], Array]) -> None:
        self.nodes, self.better = nodes, better
        self.leaves = jnp.clip(1 << (64 - lax.clz(jnp.int64(entries) - 1)), 1, most)

    def __getitem__(self, slot: Array) -> Array:
        return self.nodes[self.leaves + slot]

    def enter(self, slot: Array, entry: Array) -> Array:
        """Replace a slot's entry, and return the winner."""

        def climb(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, best = carry
            sibling = self.nodes[node ^ 1]
            self.nodes[node] = best
            return node >> 1, self.better(best, sibling)

        return self.nodes.machine.repeat(lambda carry: carry[0] > 0, climb, (self.leaves + slot, entry))[1]


def precedes(one: Array | tuple[Array, Array], other: Array | tuple[Array, Array]) -> Array:
    """Of two pairs: by their first entries, and then by their second."""
    return (one[0] < other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
