"""vLLM's queue of free KV blocks, in runs rather than block by block."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Links, Memory, Part, Register


class FreeQueue(Part):
    """Unreferenced blocks, oldest release first.

    An extent is a run of one sequence's cached blocks, evicted from its deep end. Blocks that can never be hit again
    are only counted, as the `blank` blocks ahead of an extent or at the tail.
    """

    length = Register(0)
    tail_blank = Register(0)

    def __init__(self, bank: Bank, extents: int, blocks: Array) -> None:
        super().__init__(machine := bank.machine)
        self.length = self.tail_blank = blocks
        self.links = Links(bank, extents)
        self.cached = Memory(machine, jnp.zeros(extents, jnp.int32))
        self.blank = Memory(machine, jnp.zeros(extents + bank.size, jnp.int64))

    def push_blank(self, blocks: Array) -> None:
        self.tail_blank += blocks
        self.length += blocks

    def push(self, extent: Array, blocks: Array) -> None:
        self.cached[extent] = blocks

        @self.machine.when(blocks > 0)
        def _() -> None:
            self.links.append(extent)
            self.blank[extent], self.tail_blank = self.tail_blank, 0
            self.length += blocks

    def take(self, extent: Array, blocks: Array) -> None:
        """Take out an extent that is in the queue with `blocks` blocks left."""
        follower, blank = self.links.remove(extent), self.blank[extent]
        self.blank[follower] += blank
        self.tail_blank += jnp.where(follower == self.links.end, blank, 0)
        self.length -= blocks

    def shrink_to(self, length: Array) -> None:
        """Evict from the head. Allocations commute with releases, so this can wait until the next lookup."""

        @self.machine.loop(lambda: (self.length > length) & (self.links.first() != self.links.end))
        def _() -> None:
            extent, excess = self.links.first(), self.length - length
            blank, cached = self.blank[extent], self.cached[extent]
            blank_used = jnp.minimum(excess, blank)
            evicted = jnp.minimum(excess - blank_used, cached)
            self.blank[extent], self.cached[extent] = blank - blank_used, cached - evicted
            self.length -= blank_used + evicted
            self.machine.when(evicted == cached)(lambda: self.take(extent, jnp.int64(0)))

        self.push_blank(length - self.length)
