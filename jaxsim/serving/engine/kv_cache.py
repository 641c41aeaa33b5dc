"""Paged KV memory, without and with prefix caching."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Part, Register
from jaxsim.serving.engine.free_queue import FreeQueue
from jaxsim.serving.engine.shared_prefixes import Hit, SharedPrefixes
from jaxsim.serving.scheduler import Scheduler
from jaxsim.workload import PrefixTree


class KvCache(Part):
    """The pool of blocks. Its methods take a request's `tokens` (prompt and generated) and `computed` tokens."""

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
            self.queue = FreeQueue(bank, extents, self.whole_blocks(self.usable))
            self.shared = None if tree is None else SharedPrefixes(bank, scheduler, self.queue, tree)

    @property
    def used(self) -> Array:
        return self.usable - self.free

    def whole_blocks(self, blocks: Array) -> Array:
        """From blocks of the full-attention layers, which the pool counts in, to blocks of all layers."""
        return (blocks * self.full_share + 0.5).astype(jnp.int64)

    def look_up(self, request: Array, tokens: Array, uncounted: Array | int = 0) -> Hit:
        """`uncounted` blocks have been allocated, but not yet taken off `free`."""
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

    def prefilled(self, request: Array, tokens: Array, completed: Array) -> None:
        if self.shared is not None:
            self.shared.add_last_block(request, tokens, completed)

    def release(self, request: Array, tokens: Array, computed: Array, comes_back: Array | None = None) -> None:
        """Free a request's blocks, deepest first. `tokens` is as it was at admission."""
        held = self.scheduler.blocks_for(computed)
        keyed = self.scheduler.full_blocks(computed)
        shared = jnp.int64(0) if self.shared is None else jnp.minimum(self.shared.blocks(request), keyed)
        self.free += held - shared
        if self.queue is None:
            return
        kept = 0 if comes_back is None else jnp.where(comes_back, keyed - shared, 0)
        self.queue.push_blank(held - shared - kept)
        if comes_back is not None:
            self.queue.push(request, jnp.asarray(kept))
        if self.shared is not None:
            self.free += self.shared.release(request, tokens, keyed)
