"""The decoding requests, kept so that a step costs nothing per request."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsim.kernel import Machine, Memory, Part, Register
from jaxsim.serving.scheduler import MAX_NUM_SEQS, Scheduler

REQUEST_BITS = 26
NEVER = 2**62


class Decodes(Part):
    """Every decode gains one token a step, so each is described by constants and the engine's step counter.

    A request's context is `offset + step`, and it leaves when the counter reaches its `end`.
    """

    count = Register(0)
    offset_sum = Register(0)
    window_sum = Register(0)  # Each counts as halfway through its decoding, so that a run of steps stays affine.
    lowest_key = Register(NEVER)  # (end, request): requests that end together leave in their running order.
    highest_offset = Register(-NEVER)

    def __init__(self, machine: Machine, scheduler: Scheduler, capacity: int) -> None:
        super().__init__(machine)
        self.scheduler = scheduler
        slots = min(1 << (capacity - 1).bit_length(), MAX_NUM_SEQS)
        # A tournament tree of the least (key, -offset), only as deep as the limit on sequences needs.
        self.leaves = jnp.clip(1 << (64 - lax.clz(jnp.int64(scheduler.max_num_seqs) - 1)), 1, slots)
        self.tree = Memory(machine, jnp.full((2 * slots, 2), NEVER, jnp.int64))
        self.spare_slots = Memory(machine, jnp.arange(slots, dtype=jnp.int32))  # From index `count` on.
        self.slot_and_window = Memory(machine, jnp.zeros((capacity, 2), jnp.int32))
        # Entry j: the blocks that all would hold before step j. Each `block_size` steps add one more per request.
        self.phase_blocks = Memory(machine, jnp.zeros((1, scheduler.block_size), jnp.int64))

    @property
    def next_end(self) -> Array:
        return self.lowest_key >> REQUEST_BITS

    @property
    def next_to_end(self) -> Array:
        return self.lowest_key & (2**REQUEST_BITS - 1)

    def context_sum(self, step: Array) -> Array:
        return self.offset_sum + self.count * step

    def context_max(self, step: Array) -> Array:
        return jnp.maximum(self.highest_offset + step, 0)

    def add(self, request: Array, step: Array, context: Array, final_context: Array) -> None:
        slot, offset, end = self.spare_slots[self.count], context - step, step + final_context - context
        window = jnp.minimum((context + final_context) >> 1, self.scheduler.sliding_window)
        self.slot_and_window[request] = jnp.stack([slot, window])
        self._set_leaf(slot, jnp.stack([(end << REQUEST_BITS) | request, -offset]))
        self._tally(offset, window, 1)

    def offset(self, request: Array) -> Array:
        return -self.tree[self.leaves + self.slot_and_window[request][0]][1]

    def remove(self, request: Array) -> None:
        (slot, window), offset = self.slot_and_window[request], self.offset(request)
        self._set_leaf(slot, jnp.full(2, NEVER, jnp.int64))
        self._tally(offset, window, -1)
        self.spare_slots[self.count] = slot

    def blocks_needed(self, step: Array, steps: Array | int) -> Array:
        """The new blocks that `steps` steps take, starting with `step`."""
        phase_blocks = self.phase_blocks[0]

        def held_before(step: Array) -> Array:
            cycles = self.scheduler.full_blocks(step)
            phase = step - cycles * self.scheduler.block_size
            return (
                lax.dynamic_index_in_dim(phase_blocks, phase, keepdims=False, allow_negative_indices=False)
                + cycles * self.count
            )

        return held_before(step + steps) - held_before(step)

    def steps_within(self, step: Array, blocks: Array) -> Array:
        """The most steps, starting with `step`, that take no more than `blocks` new blocks."""
        phase_blocks = self.phase_blocks[0]
        spare = blocks + self.blocks_needed(jnp.int64(0), step)
        cycles = lax.div(spare, jnp.maximum(self.count, 1))
        phases = jnp.sum(phase_blocks - phase_blocks[0] <= spare - cycles * self.count)
        return cycles * self.scheduler.block_size + phases - 1 - step

    def _tally(self, offset: Array, window: Array, sign: int) -> None:
        self.window_sum += sign * window
        self.count += sign
        self.offset_sum += sign * offset
        # Only differences are used, so the whole blocks in an offset, which may be negative, can be left out.
        within_block = offset % self.scheduler.block_size
        self.phase_blocks[0] += sign * self.scheduler.blocks_for(within_block + jnp.arange(self.scheduler.block_size))

    def _set_leaf(self, slot: Array, entry: Array) -> None:
        def climb(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, least = carry
            sibling = self.tree[node ^ 1]
            self.tree[node] = least
            return node >> 1, jnp.minimum(least, sibling)

        _, least = self.machine.repeat(lambda carry: carry[0] > 0, climb, (self.leaves + slot, entry))
        self.lowest_key, self.highest_offset = least[0], -least[1]
