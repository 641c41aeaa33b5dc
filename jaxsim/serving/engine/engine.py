"""A vLLM V1 engine. It plans a step, or a whole run of decode steps like it, and completes it when the next is due."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxsim.event_loop import Bank, Machine
from jaxsim.serving.cluster import Pool
from jaxsim.serving.engine.clock import Clock, PipelineClock
from jaxsim.serving.engine.decodes import NEVER
from jaxsim.serving.engine.lockstep import Lockstep
from jaxsim.serving.engine.planner import Planner, Pull
from jaxsim.serving.engine.records import Records
from jaxsim.serving.engine.replica import FINISHING, RELEASED, Replica
from jaxsim.serving.engine.schedule_log import Event
from jaxsim.step import Batch
from jaxsim.workload import Workload

Carry = TypeVar("Carry")


class Outside(NamedTuple):
    """How an engine meets the rest of the cluster."""

    answer: Callable[[Array, Array], None]  # Takes a request that has finished here, and the time.
    report: Callable[[Array], None]  # Called with the time, whenever the selected rank's load may have changed.
    is_watched: Bool[Array, ""] | bool  # Whether anything else depends on the moment at which a request is answered.
    holds_kv: bool  # Whether a finished request keeps its blocks until they have been pulled.
    pull: Pull | None


class Outlook(NamedTuple):
    """What ranks say of the plan that they have just made."""

    steps: Array  # For how many it holds, unless mail comes.
    mail_s: Array
    is_busy: Array
    has_decodes: Array
    requests: Array  # Running and waiting.

    def joined(self, other: "Outlook") -> "Outlook":
        joins = jnp.minimum, jnp.minimum, jnp.logical_or, jnp.logical_or, jnp.add
        return Outlook(*(join(*pair) for join, *pair in zip(joins, self, other, strict=True)))


class Engine:
    """Written for one engine. Its state is banked, so it stands for whichever of the pool's is selected."""

    def __init__(self, machine: Machine, pool: Pool, workload: Workload, outside: Outside, log_rows: int | None):
        self.machine, self.pool, self.outside, self.bank = machine, pool, outside, Bank(machine, pool.padded.engines)
        is_async = pool.scheduler.async_scheduling
        if pool.stages > 1:
            self.clock: Clock = PipelineClock(self.bank, pool.cost, pool.stages, is_async)
        else:
            self.clock = Clock(self.bank, pool.cost, in_flight=1 + is_async)
        self.lockstep = Lockstep(self.bank, pool) if pool.is_lockstep else None
        self.records = Records(self.bank, pool, len(workload), log_rows)
        self.replica = Replica(machine, pool, workload, outside.holds_kv or outside.pull is not None)
        self.planner = Planner(self.replica, self.clock, self.records, outside.pull)
        self.decodes, self.kv = self.replica.decodes, self.replica.kv
        self.replica.hold_with(self.planner)
        if not outside.holds_kv:  # A prefill pool never decodes.
            self.replica.lane_bank.hold(self.decodes)
        self.bank.hold(self.clock, self.lockstep)

    def select_rank(self, rank: Array) -> None:
        """Which must be one of the selected engine's."""
        self.replica.bank.select(rank)
        self.replica.select_lane(self.planner.lane)

    @property
    def next_mail_s(self) -> Array:
        """The earliest time at which something already on its way could change the selected rank's plan."""
        replica = self.replica
        arrival_s = jnp.where(replica.requests.waiting > 0, jnp.inf, replica.arrivals.next_due)
        if replica.transfers is None:
            return arrival_s
        matters = self.outside.holds_kv | self.planner.has_slot
        return jnp.minimum(arrival_s, jnp.where(matters, replica.transfers.next_due, jnp.inf))

    def cached_tokens(self, request: Array, now_s: Array) -> Array:
        """Of a request that has yet to be dispatched, on the selected rank."""
        steps_since_plan = jnp.maximum(self.clock.steps_planned_before(now_s) - 1, 0)
        uncounted = self.decodes.blocks_needed(self.decodes.step + 1, steps_since_plan)
        hit = self.kv.look_up(request, self.replica.prompt_tokens(request), uncounted)
        return hit.blocks * self.pool.scheduler.block_size

    def plan(self) -> None:
        clock, lockstep = self.clock, self.lockstep
        clock.begin()
        if lockstep is None:
            batch, outlook = self._plan_rank()
            steps = jnp.where(batch.decodes + batch.chunks > 0, outlook.steps, 1)
        else:

            def add_rank(index: Array, others: Outlook) -> Outlook:
                batch, outlook = self._plan_rank()
                lockstep.add(index, batch)
                return others.joined(outlook)

            lockstep.begin()
            start = Outlook(jnp.int64(NEVER), jnp.float64(jnp.inf), ~lockstep.may_sleep, jnp.array(False), jnp.int64(0))
            outlook = self._over_ranks(add_rank, start)
            batch, steps = lockstep.slowest(outlook.steps)
        is_busy = outlook.is_busy | ~clock.is_quiet
        self.records.opened(batch, outlook.requests, self.planner.blocked)
        clock.open(batch, jnp.where(is_busy, steps, 0), outlook.has_decodes)
        clock.sleep(~is_busy, outlook.mail_s)
        clock.notice(outlook.mail_s)

    def complete(self) -> None:
        """Close the open run, if any. With steps in flight its last has yet to end, and older results are handled."""
        clock, replica = self.clock, self.replica
        clock.end()
        self.records.ended(clock)
        if self.lockstep is not None:
            self._over_ranks(lambda _, __: self._complete_rank(), None)
            self.lockstep.ran(clock.steps)
            return clock.close()
        self._complete_rank()
        clock.close()
        if replica.lanes > 1:
            replica.select_lane(self.planner.lane)
        # This only spares the plan that would find nothing to do.
        is_idle = (replica.requests.running + replica.requests.waiting == 0) & replica.results.is_empty & clock.is_quiet
        return clock.sleep(is_idle & (clock.planned_s < jnp.inf), self.next_mail_s)

    def _over_ranks(self, visit: Callable[[Array, Carry], Carry], start: Carry) -> Carry:
        def advance(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            index, carry = state
            self.select_rank(self.bank.index * self.pool.ranks + index)
            return index + 1, visit(index, carry)

        return self.machine.repeat(lambda state: state[0] < self.pool.ranks, advance, (jnp.int64(0), start))[1]

    def _plan_rank(self) -> tuple[Batch, Outlook]:
        replica, planner, decodes, now_s = self.replica, self.planner, self.decodes, self.clock.planned_s
        replica.arrivals.collect(now_s, replica.requests.append)
        if self.outside.holds_kv and replica.transfers is not None:
            replica.transfers.collect(now_s, replica.release)
        batch = planner.plan(may_preempt=not self.outside.holds_kv)
        replica.note_peak()
        self.records.planned(batch)
        self.outside.report(now_s)

        # A slot that nobody waits for can as well be released after the run.
        awaited = ~replica.results.is_empty & ((replica.requests.waiting > 0) | self.outside.is_watched)
        changes = (planner.chunks > 0) | planner.preempted | awaited
        # The plan holds until a finish or a shortage of blocks.
        steps = jnp.minimum(decodes.next_end - decodes.step, 1 + decodes.steps_within(decodes.step + 1, self.kv.free))
        steps = jnp.where(changes, 1, jnp.where(decodes.count > 0, jnp.maximum(steps, 1), NEVER))
        is_busy = (replica.requests.running > 0) | planner.preempted | ~replica.results.is_empty
        return batch, Outlook(steps, self.next_mail_s, is_busy, batch.decodes > 0, replica.assigned)

    def _complete_rank(self) -> None:
        clock, decodes, has_decodes = self.clock, self.decodes, not self.outside.holds_kv
        if has_decodes:
            self.kv.free -= decodes.blocks_needed(decodes.step + 1, jnp.maximum(clock.steps - 1, 0))
            decodes.step += clock.steps
            self.records.gaps.add(decodes.count, clock.first_s, clock.growth_s, clock.steps)
        self._end_prefills(self._start_decoding if has_decodes else self._finish)
        if clock.in_flight > 1:
            self._handle_results()
        self.replica.note_peak()
        if has_decodes:
            self.machine.loop(lambda: decodes.next_end == decodes.step)(self._stop_decoding)
        if clock.in_flight == 1:
            self._handle_results()
        self.outside.report(clock.planned_s)

    def _end_prefills(self, go_on: Callable[[Array], None]) -> None:
        """Hand on the requests whose prefill ended in this step, and keep the others listed."""
        replica, chunks = self.replica, self.planner.chunks
        replica.prefills -= chunks
        self.planner.chunks = 0

        @self.machine.count(chunks)
        def _(index: Array) -> None:
            entry = replica.prefill_list[index]
            request, tokens, computed = entry
            replica.prefill_list[replica.prefills] = entry
            replica.prefills += computed < tokens
            self.machine.when(computed == tokens)(lambda: go_on(request))

    def _start_decoding(self, request: Array) -> None:
        replica, records, token_s, tokens = self.replica, self.records, self.clock.end_s, self.replica.tokens[request]
        self.decodes.add(request, tokens, replica.final_context(request))
        if replica.lanes > 1:
            replica.lane[request] = self.planner.lane
        resumed = tokens > replica.prompt_tokens(request)
        self.machine.when(resumed)(lambda: records.gaps.add(1, token_s - replica.last_token_s[request]))

        @self.machine.when(~resumed)
        def _() -> None:
            replica.first_token_s[request] = token_s
            replica.sample_load(2 * request)
            records.log.event(Event.FIRST_TOKEN, request)

    def _stop_decoding(self) -> None:
        request = self.decodes.next_to_end
        self.decodes.remove(request)
        self.replica.sample_load(2 * request + 1)
        self.records.log.event(Event.FINISHED, request)
        self._finish(request)

    def _finish(self, request: Array) -> None:
        replica, clock = self.replica, self.clock
        replica.last_token_s[request], replica.lane[request] = clock.end_s, FINISHING
        replica.results.post(request, clock.turn + clock.in_flight - 1.0)

    def _handle_results(self) -> None:
        replica = self.replica

        def handle(request: Array) -> None:
            @self.machine.when(replica.lane[request] != RELEASED)
            def _() -> None:
                if not self.outside.holds_kv:
                    replica.release(request)
                replica.requests.remove(request)

            replica.assigned -= 1
            self.outside.answer(request, self.clock.planned_s)

        replica.results.collect(jnp.where(self.clock.steps > 0, self.clock.turn, -1), handle)
