"""Deciding what one step runs: vLLM's pass over the running requests, then its pass over the waiting ones."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.kernel import Part, Register
from jaxsim.serving.engine.replica import Replica
from jaxsim.step import Batch, StepCost


class Planner(Part):
    chunks = Register(0)
    prefill_tokens = Register(0)
    chunk_s = Register(0.0)
    preempted = Register(False)
    head_blocked = Register(False)

    def __init__(self, replica: Replica, cost: StepCost) -> None:
        super().__init__(replica.machine)
        self.replica, self.cost, self.scheduler = replica, cost, replica.scheduler
        self.requests, self.decodes, self.kv = replica.requests, replica.decodes, replica.kv

    def plan(self) -> Batch:
        """Preempt, admit and allocate for the next step."""
        replica = self.replica
        self.chunks, self.prefill_tokens, self.chunk_s, self.preempted, self.head_blocked = 0, 0, 0.0, False, False
        most_blocks = self.decodes.count + replica.prefills * self.scheduler.blocks_for(self._budget)
        self.machine.when(self.kv.free < most_blocks)(self._make_room)
        self.kv.free -= self.decodes.blocks_needed(replica.step, 1)

        def can_admit() -> Array:
            return self._has_queue & ~self.blocked & (self._budget > 0)

        @self.machine.loop(lambda: (self.chunks < replica.prefills) | can_admit())
        def _() -> None:
            self.machine.when(self.chunks == replica.prefills)(self._try_to_admit)
            self.machine.when(self.chunks < replica.prefills)(self._plan_chunk)

        return Batch(
            decodes=self.decodes.count,
            context_sum=self.decodes.context_sum(replica.step),
            context_max=self.decodes.context_max(replica.step),
            chunks=self.chunks,
            prefill_tokens=self.prefill_tokens,
            chunk_s=self.chunk_s,
            padded_tokens=self.scheduler.padded_tokens(self.decodes.count + self.prefill_tokens),
            window_sum=self.decodes.window_sum,
        )

    @property
    def blocked(self) -> Array:
        """Whether a request waits for a slot or for blocks, rather than for its turn."""
        is_full = self.requests.running >= self.scheduler.max_num_seqs
        return self._has_queue & (self.head_blocked | self.preempted | is_full)

    @property
    def _has_queue(self) -> Array:
        return self.requests.waiting > 0

    @property
    def _budget(self) -> Array:
        """The tokens left in this step. Under FCFS no chunk can take a decode's, so the decodes count first."""
        return self.scheduler.max_num_batched_tokens - self.decodes.count - self.prefill_tokens

    def _wanted(self, owed: Array) -> Array:
        threshold = self.scheduler.long_prefill_token_threshold
        return owed if threshold is None else jnp.minimum(owed, threshold)

    def _next_chunk(self, tokens: Array, computed: Array, budget: Array) -> tuple[Array, Array]:
        """A prefill's tokens in this step, and the new blocks that they take."""
        granted = jnp.minimum(self._wanted(tokens - computed), budget)
        return granted, self.scheduler.blocks_for(computed + granted) - self.scheduler.blocks_for(computed)

    def _make_room(self) -> None:
        """Preempt from the end of the running list until everyone left has blocks for this step."""

        def add_prefill(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, budget, needed = carry
            _, tokens, computed = self.replica.prefill_list[index]
            granted, blocks = self._next_chunk(tokens, computed, budget)
            return index + 1, budget - granted, needed + blocks

        def preempt_if_short(_: Array) -> Array:
            start = jnp.int64(0), self._budget, self.decodes.blocks_needed(self.replica.step, 1)
            needed = self.machine.repeat(lambda carry: carry[0] < self.replica.prefills, add_prefill, start)[2]
            short = needed > self.kv.free
            self.machine.when(short)(self._preempt_last)
            return short

        self.machine.repeat(lambda short: short, preempt_if_short, jnp.array(True))

    def _preempt_last(self) -> None:
        replica, victim = self.replica, self.requests.last_running()
        self.preempted = True
        replica.preemptions[victim] += 1
        last_prefill, _, prefilled = replica.prefill_list[jnp.maximum(replica.prefills - 1, 0)]
        prefilling = (replica.prefills > 0) & (last_prefill == victim)
        # With async scheduling, the victim's last token may be in flight. It finishes all the same.
        finishing = (replica.finished > 0) & (replica.finished_list[jnp.maximum(replica.finished - 1, 0)] == victim)
        decoding = ~prefilling & ~finishing
        computed = jnp.where(finishing, replica.final_context(victim), prefilled)
        computed = jnp.where(decoding, self.decodes.offset(victim) + replica.step, computed)
        replica.release(victim, computed, comes_back=~finishing)
        replica.prefills -= prefilling
        replica.finished -= finishing
        self.machine.when(finishing)(lambda: self.requests.remove(victim))
        self.machine.when(~finishing)(lambda: self.requests.requeue(victim))

        @self.machine.when(decoding)
        def _stop_decoding() -> None:
            self.decodes.remove(victim)
            replica.tokens[victim], replica.last_token_s[victim] = computed + 1, replica.now_s

    def _try_to_admit(self) -> None:
        replica, request = self.replica, self.requests.head
        tokens = replica.tokens[request]
        hit = self.kv.look_up(request, tokens)
        cached = hit.blocks * self.scheduler.block_size
        window_blocks = self.scheduler.window_blocks(replica.final_context(request))
        fits_step = self.scheduler.enable_chunked_prefill | (self._wanted(tokens - cached) <= self._budget)
        self.head_blocked = ~fits_step | (self.scheduler.blocks_for(tokens) - hit.in_use + window_blocks > self.kv.free)

        @self.machine.when(~self.head_blocked)
        def _() -> None:
            self.kv.claim(request, tokens, hit)
            self.kv.free -= window_blocks
            self.requests.admit_head()
            replica.prefill_list[replica.prefills] = jnp.stack([request, tokens, cached])
            replica.prefills += 1

            @self.machine.when(replica.preemptions[request] == 0)
            def _() -> None:
                replica.scheduled_s[request], replica.cached_tokens[request] = replica.now_s, cached
                replica.log.admitted(request, opens_step=self.chunks == 0)

    def _plan_chunk(self) -> None:
        request, tokens, computed = self.replica.prefill_list[self.chunks]
        granted, blocks = self._next_chunk(tokens, computed, self._budget)
        self.replica.prefill_list[self.chunks] = jnp.stack([request, tokens, computed + granted])
        self.kv.free -= blocks
        self.kv.prefilled(request, tokens, computed + granted == tokens)
        self.chunks += 1
        self.prefill_tokens += granted
        self.chunk_s += self.cost.chunk_s(granted, computed)
        self.replica.log.chunk(granted, computed)
