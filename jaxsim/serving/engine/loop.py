"""One vLLM V1 replica. Each turn of its loop plans a step, then runs it, or a whole run of decode steps like it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsim.kernel import Machine, Memory, Part, Register
from jaxsim.serving.engine.clients import Clients
from jaxsim.serving.engine.decodes import Decodes
from jaxsim.serving.engine.kv_cache import KvCache
from jaxsim.serving.engine.request_list import RequestList
from jaxsim.serving.engine.schedule_log import Event, Recorder, ScheduleLog
from jaxsim.serving.engine.token_gaps import GapCounter, TokenGaps
from jaxsim.serving.scheduler import MAX_NUM_SEQS, Scheduler
from jaxsim.step import Batch, StepCost
from jaxsim.workload import Workload


class Run(NamedTuple):
    """What the engine saw. Requests are in the order sent, and the entries of those not served mean nothing."""

    sent_s: Float[Array, " n"]
    scheduled_s: Float[Array, " n"]  # The start of its first step.
    first_token_s: Float[Array, " n"]
    finish_s: Float[Array, " n"]
    cached_tokens: Int[Array, " n"]
    preemptions: Int[Array, " n"]
    load: Int[Array, "2*n 3"]  # Running, waiting and used blocks, at each request's first and last token.
    peak_blocks: Int[Array, ""]
    largest_batch: Int[Array, " 2"]  # Tokens, sequences.
    gaps: TokenGaps
    log_rows: Int[Array, ""]  # The rows that a whole log needs.
    log: ScheduleLog | None


def run_engine(
    machine: Machine,
    cost: StepCost,
    scheduler: Scheduler,
    workload: Workload,
    count: Int[Array, ""],
    served: Bool[Array, " n"],
    *,
    log_rows: int,
) -> Run:
    """Serve those of the first `count` requests that are marked `served`. They must be in order of arrival."""
    clients = Clients(machine, workload, count, served)
    engine = Engine(machine, cost, scheduler, workload, clients, Recorder(machine, len(workload), log_rows))
    machine.loop(lambda: clients.has_more | ~engine.idle)(engine.turn)
    return engine.result()


class Engine(Part):
    step = Register(0)  # The step being planned.
    now_s = Register(0.0)  # When it will start.
    planned_s = Register(0.0)  # When it is planned: with async scheduling, as the step before it starts.
    prefills = Register(0)
    finished = Register(0)  # Requests whose last token is planned, but whose result is not yet handled.
    finished_holding = Register(0)  # Those of them that still hold a slot and blocks.
    peak_blocks = Register(0)
    peak_tokens = Register(0)
    peak_sequences = Register(0)
    # The plan so far.
    chunks = Register(0)
    prefill_tokens = Register(0)
    chunk_s = Register(0.0)
    preempted = Register(False)
    head_blocked = Register(False)

    def __init__(
        self,
        machine: Machine,
        cost: StepCost,
        scheduler: Scheduler,
        workload: Workload,
        clients: Clients,
        log: Recorder,
    ) -> None:
        super().__init__(machine)
        self.cost, self.scheduler, self.workload, self.clients, self.log = cost, scheduler, workload, clients, log
        capacity = len(workload)
        self.requests = RequestList(machine, capacity)
        self.decodes = Decodes(machine, scheduler, capacity)
        self.kv = KvCache(machine, scheduler, capacity, workload.prefixes)
        self.gaps = GapCounter(machine)
        self.now_s = self.planned_s = clients.next_arrival_s

        def memory(dtype: type, *shape: int) -> Memory:
            return Memory(machine, jnp.zeros(shape, dtype))

        slots = min(capacity, MAX_NUM_SEQS)
        self.prefill_list = memory(jnp.int32, slots, 3)  # Request, tokens and computed tokens, in running order.
        self.finished_list = memory(jnp.int32, slots)
        self.tokens = Memory(machine, jnp.asarray(workload.prompt_tokens))  # Prompt and generated, at admission.
        self.first_token_s, self.last_token_s = memory(jnp.float64, capacity), memory(jnp.float64, capacity)
        self.scheduled_s = memory(jnp.float64, capacity)
        self.cached_tokens, self.preemptions = memory(jnp.int32, capacity), memory(jnp.int32, capacity)
        self.load = memory(jnp.int32, 2 * capacity, 3)

    @property
    def idle(self) -> Array:
        return self.requests.running + self.requests.waiting == 0

    def turn(self) -> None:
        self.now_s = jnp.where(self.idle, jnp.maximum(self.now_s, self.clients.next_arrival_s), self.now_s)
        self.planned_s = jnp.where(self.idle, self.now_s, self.planned_s)
        self.clients.send(self.planned_s, self.receive)
        self.plan()
        self.execute()
        self.start_decodes()
        if self.scheduler.async_scheduling:
            self.release_finished()  # Only now is the result of the step before handled.
        self.peak_blocks = jnp.maximum(self.peak_blocks, self.kv.used)
        self.finish_decodes()
        if not self.scheduler.async_scheduling:
            self.release_finished()

    def result(self) -> Run:
        return Run(
            self.clients.sent_s.array,
            self.scheduled_s.array,
            self.first_token_s.array,
            self.last_token_s.array,
            self.cached_tokens.array,
            self.preemptions.array,
            self.load.array,
            self.peak_blocks,
            jnp.stack([self.peak_tokens, self.peak_sequences]),
            self.gaps.result(),
            self.log.rows_needed,
            self.log.result(),
        )

    def receive(self, request: Array) -> None:
        self.requests.append(request)
        self.log.sent(request)

    def plan(self) -> None:
        self.chunks, self.prefill_tokens, self.chunk_s, self.preempted, self.head_blocked = 0, 0, 0.0, False, False
        most_blocks = self.decodes.count + self.prefills * self.scheduler.blocks_for(self.budget())
        self.machine.when(self.kv.free < most_blocks)(self.make_room)
        self.kv.free -= self.decodes.blocks_needed(self.step, 1)

        def can_admit() -> Array:
            has_room = (self.requests.running < self.scheduler.max_num_seqs) & (self.budget() > 0)
            return (self.requests.waiting > 0) & has_room & ~self.preempted & ~self.head_blocked

        @self.machine.loop(lambda: (self.chunks < self.prefills) | can_admit())
        def _() -> None:
            self.machine.when(self.chunks == self.prefills)(self.try_to_admit)
            self.machine.when(self.chunks < self.prefills)(self.plan_chunk)

        self.peak_blocks = jnp.maximum(self.peak_blocks, self.kv.used)

    def budget(self) -> Array:
        """The tokens left in this step. Under FCFS no chunk can take a decode's, so the decodes count first."""
        return self.scheduler.max_num_batched_tokens - self.decodes.count - self.prefill_tokens

    def wanted(self, owed: Array) -> Array:
        threshold = self.scheduler.long_prefill_token_threshold
        return owed if threshold is None else jnp.minimum(owed, threshold)

    def next_chunk(self, tokens: Array, computed: Array, budget: Array) -> tuple[Array, Array]:
        """A prefill's tokens in this step, and the new blocks that they take."""
        granted = jnp.minimum(self.wanted(tokens - computed), budget)
        return granted, self.scheduler.blocks_for(computed + granted) - self.scheduler.blocks_for(computed)

    def make_room(self) -> None:
        """Preempt from the end of the running list until everyone left has blocks for this step."""

        def short_of_blocks() -> Array:
            def add_prefill(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                index, budget, needed = carry
                _, tokens, computed = self.prefill_list[index]
                granted, blocks = self.next_chunk(tokens, computed, budget)
                return index + 1, budget - granted, needed + blocks

            start = jnp.int64(0), self.budget(), self.decodes.blocks_needed(self.step, 1)
            return self.machine.repeat(lambda carry: carry[0] < self.prefills, add_prefill, start)[2] > self.kv.free

        def preempt_if_short(_: Array) -> Array:
            short = short_of_blocks()
            self.machine.when(short)(self.preempt_last)
            return short

        self.machine.repeat(lambda short: short, preempt_if_short, jnp.array(True))

    def preempt_last(self) -> None:
        victim = self.requests.last_running()
        self.preempted = True
        self.preemptions[victim] += 1
        last_prefill, _, prefilled = self.prefill_list[jnp.maximum(self.prefills - 1, 0)]
        prefilling = (self.prefills > 0) & (last_prefill == victim)
        finishing = (self.finished_holding > 0) & (
            self.finished_list[jnp.maximum(self.finished_holding - 1, 0)] == victim
        )
        decoding = ~prefilling & ~finishing
        computed = jnp.where(finishing, self.final_context(victim), prefilled)
        computed = jnp.where(decoding, self.decodes.offset(victim) + self.step, computed)
        self.kv.release(victim, self.tokens[victim], computed, comes_back=~finishing)
        self.prefills -= prefilling
        self.finished_holding -= finishing
        self.machine.when(finishing)(lambda: self.requests.remove(victim))
        self.machine.when(~finishing)(lambda: self.requests.requeue(victim))

        @self.machine.when(decoding)
        def _stop_decoding() -> None:
            self.decodes.remove(victim)
            self.tokens[victim], self.last_token_s[victim] = computed + 1, self.now_s

    def try_to_admit(self) -> None:
        request = self.requests.head
        tokens = self.tokens[request]
        hit = self.kv.look_up(request, tokens)
        cached = hit.blocks * self.scheduler.block_size
        fits_step = self.scheduler.enable_chunked_prefill | (self.wanted(tokens - cached) <= self.budget())
        self.head_blocked = ~fits_step | (self.scheduler.blocks_for(tokens) - hit.in_use > self.kv.free)

        @self.machine.when(~self.head_blocked)
        def _() -> None:
            self.kv.claim(request, tokens, hit)
            self.requests.admit_head()
            self.prefill_list[self.prefills] = jnp.stack([request, tokens, cached])
            self.prefills += 1

            @self.machine.when(self.preemptions[request] == 0)
            def _() -> None:
                self.scheduled_s[request], self.cached_tokens[request] = self.now_s, cached
                self.log.admitted(request, opens_step=self.chunks == 0)

    def plan_chunk(self) -> None:
        request, tokens, computed = self.prefill_list[self.chunks]
        granted, blocks = self.next_chunk(tokens, computed, self.budget())
        self.prefill_list[self.chunks] = jnp.stack([request, tokens, computed + granted])
        self.kv.free -= blocks
        self.kv.prefilled(request, tokens, computed + granted == tokens)
        self.chunks += 1
        self.prefill_tokens += granted
        self.chunk_s += self.cost.chunk_s(granted, computed)
        self.log.chunk(granted, computed)

    def execute(self) -> None:
        decodes, tokens = self.decodes.count, self.decodes.count + self.prefill_tokens
        batch = Batch(
            decodes,
            self.decodes.context_sum(self.step),
            self.decodes.context_max(self.step),
            self.chunks,
            self.prefill_tokens,
            self.chunk_s,
            self.scheduler.padded_tokens(tokens),
        )
        first_s = self.cost.step_s(batch)
        growth_s = self.cost.step_s(after_steps(batch, 1)) - first_s
        steps = self.steps_unchanged(first_s, growth_s)
        last_s = first_s + growth_s * (steps - 1)
        start_s, self.now_s = self.now_s, self.now_s + steps * (first_s + last_s) / 2
        last_start_s = jnp.where(steps == 1, start_s, self.now_s - last_s)
        self.planned_s = last_start_s if self.scheduler.async_scheduling else self.now_s
        self.kv.free -= self.decodes.blocks_needed(self.step + 1, steps - 1)
        self.step += steps
        self.gaps.add(decodes, first_s, growth_s, steps)
        self.peak_tokens = jnp.maximum(self.peak_tokens, tokens)
        self.peak_sequences = jnp.maximum(self.peak_sequences, decodes + self.chunks)
        blocked = self.head_blocked | self.preempted | (self.requests.running >= self.scheduler.max_num_seqs)
        self.log.turn(
            after_steps(batch, steps >> 1), steps, (first_s + last_s) / 2, blocked & (self.requests.waiting > 0)
        )

    def steps_unchanged(self, first_s: Array, growth_s: Array) -> Array:
        """For how many steps the plan holds: until a finish, an arrival that could be admitted, or a shortage."""
        waiting = self.requests.waiting > 0
        # A slot that nobody waits for can as well be released after the run.
        awaited = (self.finished > 0) & (waiting | self.clients.closed_loop)
        only_decodes = (self.chunks == 0) & (self.decodes.count > 0) & ~self.preempted & ~awaited
        wait_s = jnp.maximum(self.clients.next_arrival_s - self.now_s, 0.0)
        linear_s = first_s - growth_s / 2
        to_arrival = 2 * wait_s / (linear_s + jnp.sqrt(linear_s**2 + 2 * growth_s * wait_s))
        # Rounding must err on the short side, which only costs a turn.
        to_arrival = jnp.ceil(to_arrival - 1e-6) + self.scheduler.async_scheduling
        steps = self.decodes.next_end - self.step
        steps = jnp.where(self.clients.can_send & ~waiting & (to_arrival < steps), to_arrival.astype(jnp.int64), steps)
        steps = jnp.minimum(steps, 1 + self.decodes.steps_within(self.step + 1, self.kv.free))
        return jnp.where(only_decodes, jnp.maximum(steps, 1), 1)

    def start_decodes(self) -> None:
        """Requests whose prefill ended in this step have a token, and decode from the next."""
        self.prefills = 0

        @self.machine.count(self.chunks)
        def _(index: Array) -> None:
            entry = self.prefill_list[index]
            request, tokens, computed = entry
            self.prefill_list[self.prefills] = entry
            self.prefills += computed < tokens

            @self.machine.when(computed == tokens)
            def _() -> None:
                self.decodes.add(request, tokens - self.step, self.step + self.final_context(request) - tokens)
                resumed = tokens > self.machine.read(self.workload.prompt_tokens, request)
                self.machine.when(resumed)(lambda: self.gaps.add(1, self.now_s - self.last_token_s[request]))

                @self.machine.when(~resumed)
                def _() -> None:
                    self.first_token_s[request] = self.now_s
                    self.load[2 * request] = self.current_load()
                    self.log.event(Event.FIRST_TOKEN, request)

    def finish_decodes(self) -> None:
        @self.machine.loop(lambda: self.decodes.next_end == self.step)
        def _() -> None:
            request = self.decodes.next_to_end
            self.decodes.remove(request)
            self.last_token_s[request] = self.now_s
            self.load[2 * request + 1] = self.current_load()
            self.finished_list[self.finished] = request
            self.finished = self.finished_holding = self.finished + 1
            self.log.event(Event.FINISHED, request)

    def release_finished(self) -> None:
        @self.machine.count(self.finished_holding)
        def _(index: Array) -> None:
            request = self.finished_list[index]
            self.kv.release(request, self.tokens[request], self.final_context(request))
            self.requests.remove(request)

        self.clients.answered(self.finished)
        self.log.last_answered = self.finished_list[jnp.maximum(self.finished - 1, 0)]
        self.finished = self.finished_holding = 0

    def final_context(self, request: Array) -> Array:
        """The last token is never fed back, so it has no KV."""
        return (
            self.machine.read(self.workload.prompt_tokens, request)
            + self.machine.read(self.workload.output_tokens, request)
            - 1
        )

    def current_load(self) -> Array:
        return jnp.stack([self.requests.running, self.requests.waiting, self.kv.used])


def after_steps(batch: Batch, steps: Array | int) -> Batch:
    """The same requests, `steps` tokens further on."""
    return batch._replace(
        context_sum=batch.context_sum + steps * batch.decodes,
        context_max=batch.context_max + steps * jnp.minimum(batch.decodes, 1),
    )
