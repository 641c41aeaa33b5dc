"""A rank's decoding requests, kept so that a step takes no work for each of them."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsim.event_loop import Bank, Memory, Part, Register, Tournament
from jaxsim.serving.engine_core.itl_histogram import ItlCounter
from jaxsim.serving.scheduler import Scheduler

REQUEST_BITS = 26
_REQUEST_MASK = 2**REQUEST_BITS - 1
NEVER = 2**62


class Decodes(Part):
    """The requests that are decoding, with the sums that price a step and the next of them to finish.

    Every decode gains one token a step, so constants and one step counter describe them all. A request's context is
    `offset + step`, and it leaves when the counter reaches its `end`.
    """

    step = Register(0)  # The step being planned.
    count = Register(0)
    offset_sum = Register(0)
    window_sum = Register(0)  # Each counts as halfway through its decoding, so that a jump stays affine.
    lowest_key = Register(NEVER)  # (end, request): requests that end together leave in the order sent.
    highest_offset = Register(-NEVER)

    def __init__(self, bank: Bank, scheduler: Scheduler, capacity: int, slots: int) -> None:
        super().__init__(bank.machine)
        self.scheduler = scheduler
        nodes = bank.memory(jnp.full((2 * slots, 2), NEVER, jnp.int64))
        self.tree = Tournament(nodes, slots, scheduler.max_num_seqs, jnp.minimum)  # Of (key, -offset).
        self.spare_slots = bank.memory(jnp.arange(slots, dtype=jnp.int32))  # From index `count` on.
        self.slot_and_window = Memory(self.machine, jnp.zeros((capacity, 2), jnp.int32))
        # Entry j: the blocks that all would hold before step j. Each `block_size` steps add one more per request.
        self.phase_blocks = bank.memory(jnp.zeros((1, scheduler.block_size), jnp.int64))

    @property
    def next_end(self) -> Array:
        """The value of `step` at which the next request leaves."""
        return self.lowest_key >> REQUEST_BITS

    @property
    def next_to_end(self) -> Array:
        return self.lowest_key & _REQUEST_MASK

    @property
    def context_sum(self) -> Array:
        return self.offset_sum + self.count * self.step

    @property
    def context_max(self) -> Array:
        return jnp.maximum(self.highest_offset + self.step, 0)

    def add(self, request: Array, context: Array, final_context: Array) -> None:
        slot, offset, end = self.spare_slots[self.count], context - self.step, self.step + final_context - context
        window = jnp.minimum((context + final_context) >> 1, self.scheduler.sliding_window)
        self.slot_and_window[request] = jnp.stack([slot, window])
        self._set_leaf(slot, jnp.stack([(end << REQUEST_BITS) | request, -offset]))
        self._tally(offset, window, 1)

    def remove(self, request: Array) -> Array:
        """Take a request out, and return its context."""
        slot, window = self.slot_and_window[request]
        _, minus_offset = self.tree[slot]
        offset = -minus_offset
        self._set_leaf(slot, jnp.full(2, NEVER, jnp.int64))
        self._tally(offset, window, -1)
        self.spare_slots[self.count] = slot
        return offset + self.step

    def find(self, request: Array) -> tuple[Array, Array]:
        """Whether a request is decoding here and, if so, its context."""
        slot, _ = self.slot_and_window[request]
        key, minus_offset = self.tree[slot]
        return (key != NEVER) & ((key & _REQUEST_MASK) == request), self.step - minus_offset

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
        self.lowest_key, minus_offset = self.tree.enter(slot, entry)
        self.highest_offset = -minus_offset


class StalledDecodes(Part):
    """When each decode got its latest token, under a policy whose prefill steps make the decodes wait.

    For most, that is the end of the last decode step. Only those that have joined since then are listed.
    """

    last_step_s = Register(0.0)
    joined = Register(0)  # The length of `joined_list`.

    def __init__(self, ranks: Bank, slots: int) -> None:
        super().__init__(ranks.machine)
        self.joined_list = ranks.memory(jnp.zeros((slots, 2)))  # Request, and the time of its token.

    def add(self, request: Array, token_s: Array) -> None:
        self.joined_list[self.joined] = jnp.stack([request, token_s])
        self.joined += 1

    def remove(self, request: Array) -> Array:
        """Forget a preempted request, and return the time of its latest token."""

        def visit(index: Array, token_s: Array) -> Array:
            listed, listed_s = self.joined_list[index]
            is_found = (index < self.joined) & (listed == request)

            @self.machine.when(is_found)
            def _() -> None:
                self.joined -= 1
                self.joined_list[index] = self.joined_list[self.joined]

            return jnp.where(is_found, listed_s, token_s)

        return self.machine.fold(self.joined, visit, self.last_step_s)

    def resume(self, itl: ItlCounter, decodes: Array, first_step_end_s: Array, end_s: Array) -> None:
        """Count each decode's wait for its first token of a jump, which lasts until `end_s`."""
        itl.add(decodes - self.joined, first_step_end_s - self.last_step_s)

        @self.machine.count(self.joined)
        def _(index: Array) -> None:
            _, token_s = self.joined_list[index]
            itl.add(1, first_step_end_s - token_s)

        self.joined, self.last_step_s = 0, end_s
