"""One vLLM V1 replica. Each turn of its loop plans a step, then runs it, or a whole run of decode steps like it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsim.kernel import Machine, Part, Register
from jaxsim.serving.engine.clients import Clients
from jaxsim.serving.engine.planner import Planner
from jaxsim.serving.engine.replica import Replica
from jaxsim.serving.engine.schedule_log import Event, ScheduleLog
from jaxsim.serving.engine.token_gaps import GapCounter, TokenGaps
from jaxsim.serving.scheduler import Scheduler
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
    clients, replica = Clients(machine, workload, count, served), Replica(machine, scheduler, workload, log_rows)
    engine = Engine(replica, cost, clients)
    machine.loop(lambda: clients.has_more | ~replica.idle)(engine.turn)
    return Run(
        sent_s=clients.sent_s.array,
        scheduled_s=replica.scheduled_s.array,
        first_token_s=replica.first_token_s.array,
        finish_s=replica.last_token_s.array,
        cached_tokens=replica.cached_tokens.array,
        preemptions=replica.preemptions.array,
        load=replica.load.array,
        peak_blocks=replica.kv.whole_blocks(engine.peak_blocks),
        largest_batch=jnp.stack([engine.peak_tokens, engine.peak_sequences]),
        gaps=engine.gaps.result(),
        log_rows=replica.log.rows_needed,
        log=replica.log.result(),
    )


class Engine(Part):
    planned_s = Register(0.0)  # When the next step is planned: with async scheduling, as the step before it starts.
    unanswered = Register(0)  # Requests whose last token is planned, but whose result is not yet handled.
    peak_blocks = Register(0)
    peak_tokens = Register(0)
    peak_sequences = Register(0)

    def __init__(self, replica: Replica, cost: StepCost, clients: Clients) -> None:
        super().__init__(replica.machine)
        self.replica, self.cost, self.clients, self.planner = replica, cost, clients, Planner(replica, cost)
        self.is_async, self.decodes, self.kv = replica.scheduler.async_scheduling, replica.decodes, replica.kv
        self.gaps = GapCounter(self.machine)
        replica.now_s = clients.next_arrival_s

    def turn(self) -> None:
        replica = self.replica
        replica.now_s = jnp.where(replica.idle, jnp.maximum(replica.now_s, self.clients.next_arrival_s), replica.now_s)
        self.planned_s = jnp.where(replica.idle, replica.now_s, self.planned_s)
        self.clients.send(self.planned_s, self._receive)
        batch = self.planner.plan()
        self._note_peaks(batch)
        self._run(batch)
        self._start_decodes(batch.chunks)
        if self.is_async:
            self._handle_results()  # Only now, those of the step before.
        self._note_peaks(batch)
        self._finish_decodes()
        if not self.is_async:
            self._handle_results()

    def _receive(self, request: Array) -> None:
        self.replica.requests.append(request)
        self.replica.log.sent(request)

    def _note_peaks(self, batch: Batch) -> None:
        self.peak_blocks = jnp.maximum(self.peak_blocks, self.kv.used)
        self.peak_tokens = jnp.maximum(self.peak_tokens, batch.decodes + batch.prefill_tokens)
        self.peak_sequences = jnp.maximum(self.peak_sequences, batch.decodes + batch.chunks)

    def _run(self, batch: Batch) -> None:
        """Each step of a run of decodes is longer than the last by the same amount, so the run has a closed form."""
        replica, first_s = self.replica, self.cost.step_s(batch)
        growth_s = self.cost.step_s(_after_steps(batch, 1)) - first_s
        steps = self._steps_unchanged(batch, first_s, growth_s)
        last_s = first_s + growth_s * (steps - 1)
        mean_s = (first_s + last_s) / 2
        start_s, replica.now_s = replica.now_s, replica.now_s + steps * mean_s
        self.planned_s = jnp.where(steps == 1, start_s, replica.now_s - last_s) if self.is_async else replica.now_s
        self.kv.free -= self.decodes.blocks_needed(replica.step + 1, steps - 1)
        replica.step += steps
        self.gaps.add(batch.decodes, first_s, growth_s, steps)
        replica.log.turn(_after_steps(batch, steps >> 1), steps, mean_s, self.planner.blocked)

    def _steps_unchanged(self, batch: Batch, first_s: Array, growth_s: Array) -> Array:
        """For how many steps the plan holds: until a finish, an arrival that could be admitted, or a shortage."""
        replica = self.replica
        waiting = replica.requests.waiting > 0
        # A slot that nobody waits for can as well be released after the run.
        awaited = (self.unanswered > 0) & (waiting | self.clients.closed_loop)
        only_decodes = (batch.chunks == 0) & (batch.decodes > 0) & ~self.planner.preempted & ~awaited
        wait_s = jnp.maximum(self.clients.next_arrival_s - replica.now_s, 0.0)
        linear_s = first_s - growth_s / 2
        to_arrival = 2 * wait_s / (linear_s + jnp.sqrt(linear_s**2 + 2 * growth_s * wait_s))
        # Rounding must err on the short side, which only costs a turn.
        to_arrival = jnp.ceil(to_arrival - 1e-6) + self.is_async
        steps = self.decodes.next_end - replica.step
        steps = jnp.where(self.clients.can_send & ~waiting & (to_arrival < steps), to_arrival.astype(jnp.int64), steps)
        steps = jnp.minimum(steps, 1 + self.decodes.steps_within(replica.step + 1, self.kv.free))
        return jnp.where(only_decodes, jnp.maximum(steps, 1), 1)

    def _start_decodes(self, chunks: Array) -> None:
        """Requests whose prefill ended in this step have a token, and decode from the next."""
        replica = self.replica
        replica.prefills = 0

        @self.machine.count(chunks)
        def _(index: Array) -> None:
            entry = replica.prefill_list[index]
            request, tokens, computed = entry
            replica.prefill_list[replica.prefills] = entry
            replica.prefills += computed < tokens

            @self.machine.when(computed == tokens)
            def _() -> None:
                self.decodes.add(request, replica.step, tokens, replica.final_context(request))
                resumed = tokens > replica.prompt_tokens(request)
                self.machine.when(resumed)(lambda: self.gaps.add(1, replica.now_s - replica.last_token_s[request]))

                @self.machine.when(~resumed)
                def _() -> None:
                    replica.first_token_s[request] = replica.now_s
                    replica.sample_load(2 * request)
                    replica.log.event(Event.FIRST_TOKEN, request)

    def _finish_decodes(self) -> None:
        replica = self.replica

        @self.machine.loop(lambda: self.decodes.next_end == replica.step)
        def _() -> None:
            request = self.decodes.next_to_end
            self.decodes.remove(request)
            replica.last_token_s[request] = replica.now_s
            replica.sample_load(2 * request + 1)
            replica.finished_list[replica.finished] = request
            replica.finished = self.unanswered = replica.finished + 1
            replica.log.event(Event.FINISHED, request)

    def _handle_results(self) -> None:
        replica = self.replica

        @self.machine.count(replica.finished)
        def _(index: Array) -> None:
            request = replica.finished_list[index]
            replica.release(request)
            replica.requests.remove(request)

        self.clients.answered(self.unanswered)
        replica.log.last_answered = replica.finished_list[jnp.maximum(self.unanswered - 1, 0)]
        replica.finished = self.unanswered = 0


def _after_steps(batch: Batch, steps: Array | int) -> Batch:
    """The same requests, `steps` tokens further on."""
    return batch._replace(
        context_sum=batch.context_sum + steps * batch.decodes,
        context_max=batch.context_max + steps * jnp.minimum(batch.decodes, 1),
    )
