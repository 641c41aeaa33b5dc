"""A rank's paged KV cache, with or without prefix caching."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Part, Register
from jaxsim.serving.engine_core.prefix_cache import FreeBlockQueue, Hit, SharedPrefixes
from jaxsim.serving.scheduler import Scheduler
from jaxsim.workload import PrefixTree


class KvCache(Part):
    """Counts a rank's free blocks, and keeps its prefix cache.

    A request's `tokens` are its prompt and what it had generated when it was last admitted. Its `computed` tokens are
    those that have KV.
    """

    free = Register(0)

    def __init__(self, bank: Bank, scheduler: Scheduler, capacity: int, tree: PrefixTree | None) -> None:
        super().__init__(bank.machine)
        self.scheduler = scheduler
        self.free = self.usable = scheduler.usable_blocks()
        self.full_share = (scheduler.num_gpu_blocks - 1) / self.usable
        self.queue = self.shared = None
        if scheduler.enable_prefix_caching:
            # Extent r is the blocks that only request r can hit, which it does after a preemption.
            extents = capacity if tree is None else 2 * capacity + bank.size * len(tree.parent)
            self.queue = FreeBlockQueue(bank, extents, self.whole_blocks(self.usable))
            self.shared = None if tree is None else SharedPrefixes(bank, scheduler, self.queue, tree)

    @property
    def used(self) -> Array:
        return self.usable - self.free

    def whole_blocks(self, blocks: Array) -> Array:
        """Convert from blocks of the full-attention layers, which `free` counts, to blocks of all layers."""
        return (blocks * self.full_share + 0.5).astype(jnp.int64)

    def look_up(self, request: Array, tokens: Array, uncounted: Array | int = 0) -> Hit:
        """What a request would find cached, if `uncounted` more blocks than `free` says have been allocated."""
        none = jnp.int64(0)
        if self.queue is None:
            return Hit(none, none)
        # A sliding layer's blocks are freed early but stay cached, so a cached token takes room in every layer.
        self.queue.shrink_to(self.whole_blocks(self.free - uncounted))
        hit = Hit(none, none) if self.shared is None else self.shared.look_up(request, tokens)
        return Hit(hit.blocks + self.queue.cached[request], hit.in_use)

    def claim(self, request: Array, tokens: Array, hit: Hit) -> None:
        """Hold what `look_up` has just found."""
        self.free -= hit.blocks - hit.in_use
        if (queue := self.queue) is not None:
            own = queue.cached[request]
            self.machine.when(own > 0)(lambda: queue.take(request, own))
        if self.shared is not None:
            self.shared.claim(request, tokens)

    def prefilled(self, request: Array, tokens: Array, is_complete: Array) -> None:
        """Take note of a chunk of a request's prefill."""
        if self.shared is not None:
            self.shared.add_last_block(request, tokens, is_complete)

    def release(self, request: Array, tokens: Array, computed: Array, comes_back: Array | None = None) -> None:
        """Free a request's blocks, last first. Its own stay cached only if it `comes_back`, after a preemption."""
        held = self.scheduler.blocks_for(computed)
        full = self.scheduler.full_blocks(computed)
        shared = jnp.int64(0) if self.shared is None else jnp.minimum(self.shared.blocks(request), full)
        self.free += held - shared
        if self.queue is None:
            return
        kept = 0 if comes_back is None else jnp.where(comes_back, full - shared, 0)
        self.queue.push_uncached(held - shared - kept)
        if comes_back is not None:
            self.queue.push(request, jnp.asarray(kept))
        if self.shared is not None:
            self.free += self.shared.release(request, tokens, full)
