"""Deciding what one step runs: vLLM's pass over the running requests, then its pass over the waiting ones."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Part, Register
from jaxsim.serving.engine.clock import Clock
from jaxsim.serving.engine.records import Records
from jaxsim.serving.engine.replica import FINISHING, RELEASED, Replica
from jaxsim.step import Batch

# (request, tokens) -> when they will have landed.
Pull = Callable[[Array, Array], Array]


class Planner(Part):
    """With a `pull`, a new request's KV comes from a prefill pool, and only its last prompt token is computed here."""

    chunks = Register(0)  # The entries of the prefill list that are in the step.
    prefill_tokens = Register(0)
    chunk_s = Register(0.0)
    preempted = Register(False)
    head_blocked = Register(False)

    def __init__(self, replica: Replica, clock: Clock, records: Records, pull: Pull | None) -> None:
        super().__init__(replica.machine)
        self.replica, self.clock, self.records, self.scheduler = replica, clock, records, replica.scheduler
        self.requests, self.decodes, self.kv = replica.requests, replica.decodes, replica.kv
        self.pull, self.landings = pull, replica.transfers if pull else None

    def plan(self, may_preempt: bool) -> Batch:
        """Preempt, admit and allocate for the next step."""
        replica = self.replica
        self.chunks, self.prefill_tokens, self.chunk_s, self.preempted, self.head_blocked = 0, 0, 0.0, False, False
        most_blocks = self.decodes.count + replica.prefills * self.scheduler.blocks_for(self._budget)
        if may_preempt:  # A prefill alone cannot run short, since admission found room for all of it.
            self.machine.when(self.kv.free < most_blocks)(self._make_room)
        self.kv.free -= self.decodes.blocks_needed(self.decodes.step, 1)

        def can_admit() -> Array:
            has_candidate = self._has_landed | (self._has_queue & ~self.head_blocked)
            return has_candidate & self.has_slot & ~self.preempted & (self._budget > 0)

        @self.machine.loop(lambda: (self.chunks < replica.prefills) | can_admit())
        def _() -> None:
            if self.landings is not None:
                self.machine.when((self.chunks == replica.prefills) & self._has_landed)(self._admit_landed)
            self.machine.when(self.chunks == replica.prefills)(self._try_to_admit)
            self.machine.when(self.chunks < replica.prefills)(self._plan_chunk)

        batch = Batch(
            decodes=self.decodes.count,
            context_sum=self.decodes.context_sum,
            context_max=self.decodes.context_max,
            chunks=self.chunks,
            prefill_tokens=self.prefill_tokens,
            chunk_s=self.chunk_s,
            padded_tokens=self.scheduler.padded_tokens(self.decodes.count + self.prefill_tokens),
            window_sum=self.decodes.window_sum,
        )
        return batch if self.landings is None else self._with_landed_as_decodes(batch)

    @property
    def blocked(self) -> Array:
        """Whether a request waits for a slot or for blocks, rather than for its turn."""
        return self._has_queue & (self.head_blocked | self.preempted | ~self.has_slot)

    @property
    def has_slot(self) -> Array:
        return self.requests.running < self.scheduler.max_num_seqs

    @property
    def lane(self) -> Array:
        return self.clock.turn % self.replica.lanes

    @property
    def _has_queue(self) -> Array:
        return self.requests.waiting > 0

    @property
    def _has_landed(self) -> Array | bool:
        return False if self.landings is None else self.landings.next_due <= self.clock.planned_s

    def _is_remote(self, request: Array) -> Array | bool:
        """A request that was preempted is recomputed here."""
        return False if self.landings is None else self.replica.preemptions[request] == 0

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
            start = jnp.int64(0), self._budget, self.decodes.blocks_needed(self.decodes.step, 1)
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
        prefilling, lane = (replica.prefills > 0) & (last_prefill == victim), replica.lane[victim]
        finishing = lane == FINISHING  # Its last token is in flight, and it finishes all the same.

        def stop_decoding() -> Array:
            replica.select_lane(lane)
            context = self.decodes.remove(victim)
            replica.select_lane(self.lane)
            replica.last_token_s[victim] = self.clock.token_s(lane)
            return context

        decoding = ~prefilling & ~finishing
        computed = jnp.where(finishing, replica.final_context(victim), prefilled)
        computed = self.machine.value_if(decoding, stop_decoding, computed)
        replica.release(victim, computed, comes_back=~finishing)
        replica.tokens[victim] = jnp.where(decoding, computed + 1, replica.tokens[victim])
        replica.prefills -= prefilling
        replica.lane[victim] = jnp.where(finishing, RELEASED, 0)
        self.machine.when(finishing)(lambda: self.requests.remove(victim))
        self.machine.when(~finishing)(lambda: self.requests.requeue(victim))

    def _try_to_admit(self) -> None:
        replica, request = self.replica, self.requests.head
        tokens, is_remote = replica.tokens[request], self._is_remote(request)
        hit = self.kv.look_up(request, tokens)
        cached = hit.blocks * self.scheduler.block_size
        window_blocks = self.scheduler.window_blocks(replica.final_context(request))
        fits_step = self.scheduler.enable_chunked_prefill | is_remote | (self._wanted(tokens - cached) <= self._budget)
        self.head_blocked = ~fits_step | (self.scheduler.blocks_for(tokens) - hit.in_use + window_blocks > self.kv.free)

        def admit() -> None:
            self.requests.admit_head()
            self._list_prefill(request, tokens, cached)

        def start_pull() -> None:
            assert self.pull and self.landings
            self.requests.set_head_aside()
            self.kv.free -= self.scheduler.blocks_for(tokens) - hit.blocks
            self.landings.post(request, self.pull(request, tokens - cached))

        @self.machine.when(~self.head_blocked)
        def _() -> None:
            self.kv.claim(request, tokens, hit)
            self.kv.free -= window_blocks

            @self.machine.when(replica.preemptions[request] == 0)
            def _() -> None:
                replica.scheduled_s[request], replica.cached_tokens[request] = self.clock.start_s, cached
                self.records.log.admitted(request, opens_step=self.chunks == 0)

            if self.landings is None:
                return admit()
            self.machine.when(jnp.asarray(is_remote))(start_pull)
            return self.machine.when(jnp.logical_not(is_remote))(admit)

    def _admit_landed(self) -> None:
        assert self.landings
        request = self.landings.take()
        tokens = self.replica.tokens[request]
        self.requests.admit_from_aside(request)
        # It holds its last token's block already, which the chunk is about to take.
        self.kv.free += self.scheduler.blocks_for(tokens) - self.scheduler.blocks_for(tokens - 1)
        self._list_prefill(request, tokens, tokens - 1)

    def _list_prefill(self, request: Array, tokens: Array, computed: Array) -> None:
        self.replica.prefill_list[self.replica.prefills] = jnp.stack([request, tokens, computed])
        self.replica.prefills += 1

    def _plan_chunk(self) -> None:
        request, tokens, computed = self.replica.prefill_list[self.chunks]
        granted, blocks = self._next_chunk(tokens, computed, self._budget)
        self.replica.prefill_list[self.chunks] = jnp.stack([request, tokens, computed + granted])
        self.kv.free -= blocks
        self.kv.prefilled(request, tokens, computed + granted == tokens)
        self.chunks += 1
        self.prefill_tokens += granted
        chunk_s = jnp.where(self._is_remote(request), 0.0, self.clock.cost.chunk_s(granted, computed))
        self.chunk_s += chunk_s
        self.records.chunk(granted, computed, chunk_s)

    def _with_landed_as_decodes(self, batch: Batch) -> Batch:
        """The kernels cannot tell the one token that follows a pull from a decode's."""

        def move(carry: tuple[Array, Batch]) -> tuple[Array, Batch]:
            index, batch = carry
            request, tokens, _ = self.replica.prefill_list[index]
            landed = jnp.int64(self._is_remote(request))
            context = landed * (tokens - 1)
            assert batch.window_sum is not None
            return index + 1, batch._replace(
                decodes=batch.decodes + landed,
                context_sum=batch.context_sum + context,
                context_max=jnp.maximum(batch.context_max, context),
                chunks=batch.chunks - landed,
                prefill_tokens=batch.prefill_tokens - landed,
                window_sum=jnp.minimum(context, self.scheduler.sliding_window) + batch.window_sum,
            )

        return self.machine.repeat(lambda carry: carry[0] < self.chunks, move, (jnp.int64(0), batch))[1]
