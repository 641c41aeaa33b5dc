"""When an engine's steps run, and when it plans the next."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Part, Register
from jaxsim.step import Batch, StepCost


class Clock(Part):
    """A plan holds for a run of steps, each longer than the last by the same amount, so the run has a closed form.

    The run stays open until the next plan is due, and mail that comes meanwhile cuts it short.
    """

    turn = Register(0)  # The runs that have been closed.
    planned_s = Register(jnp.inf)  # The next plan: with async scheduling, as the step before it starts.
    start_s = Register(-jnp.inf)  # Of the open run. Without one, the earliest time for the next plan.
    end_s = Register(-jnp.inf)  # Of the last run that was closed.
    steps = Register(0)
    first_s = Register(0.0)  # From a decode's last token to its first in the run.
    growth_s = Register(0.0)
    busy_s = Register(0.0)

    def __init__(self, bank: Bank, cost: StepCost, in_flight: int) -> None:
        super().__init__(bank.machine)
        self.cost, self.in_flight = cost, in_flight

    @property
    def is_quiet(self) -> Array:
        """Whether every step has ended by the next plan."""
        return self.end_s <= self.planned_s

    @property
    def mean_step_s(self) -> Array:
        return self.first_s + self.growth_s * (self.steps - 1) / 2

    def begin(self) -> None:
        self.start_s = jnp.maximum(self.end_s, self.planned_s)

    def open(self, batch: Batch, steps: Array, has_decodes: Array) -> None:
        """A run of no steps leaves the clock as it is."""
        self.first_s, self.steps = self.cost.step_s(batch), steps
        self.growth_s = self.cost.step_s(after_steps(batch, 1)) - self.first_s
        self.planned_s = jnp.where(steps > 0, self._next_plan_s, self.planned_s)

    def sleep(self, condition: Array, mail_s: Array) -> None:
        """Plan nothing until mail comes."""
        self.start_s = jnp.where(condition, self.planned_s, self.start_s)
        self.planned_s = jnp.where(condition, jnp.maximum(self.planned_s, mail_s), self.planned_s)

    def notice(self, mail_s: Array) -> None:
        """Have a plan made as soon as the engine can know of something that happens at `mail_s`."""

        @self.machine.when((mail_s < self.planned_s) & (self.steps != 1))
        def _() -> None:
            self.steps = self.steps_planned_before(mail_s)
            self.planned_s = jnp.where(self.steps > 0, self._next_plan_s, jnp.maximum(mail_s, self.start_s))

    def steps_planned_before(self, time_s: Array) -> Array:
        """Of the open run."""
        wait_s, linear_s = jnp.maximum(time_s - self.start_s, 0.0), self.first_s - self.growth_s / 2
        begun = 2 * wait_s / (linear_s + jnp.sqrt(linear_s**2 + 2 * self.growth_s * wait_s))
        # Rounding must err on the short side, which only costs a turn.
        planned = jnp.maximum(jnp.ceil(begun - 1e-6) + self.in_flight - 1, 1)
        return jnp.where(planned < self.steps, planned.astype(jnp.int64), self.steps)

    def end(self) -> None:
        """The open run can no longer be cut short."""
        self.end_s = jnp.where(self.steps > 0, self.start_s + self.steps * self.mean_step_s, self.end_s)
        self.busy_s += self.steps * self.mean_step_s

    def close(self) -> None:
        self.start_s = jnp.where(self.steps > 0, self.planned_s, self.start_s)
        self.turn += self.steps > 0
        self.steps = 0

    def token_s(self, lane: Array) -> Array:
        """When the decodes of a lane get their latest token."""
        return self.end_s

    @property
    def _next_plan_s(self) -> Array:
        known = self.steps - (self.in_flight - 1)
        return self.start_s + known * (self.first_s + self.growth_s * (known - 1) / 2)


class PipelineClock(Clock):
    """One step a turn. The engine has a place for each stage, and plans again when the oldest step in them returns."""

    open_end_s = Register(-jnp.inf)

    def __init__(self, bank: Bank, cost: StepCost, stages: int, is_async: bool) -> None:
        super().__init__(bank, cost, stages)
        self.is_async = is_async
        self.stage_free_s = bank.memory(jnp.full((1, stages), -jnp.inf))
        self.returns_s = bank.memory(jnp.full(stages, -jnp.inf))

    def begin(self) -> None:
        self.start_s = jnp.maximum(self.stage_free_s[0][0], self.planned_s)

    def open(self, batch: Batch, steps: Array, has_decodes: Array) -> None:
        self.machine.when(steps > 0)(lambda: self._pass_through(batch, has_decodes))

    def _pass_through(self, batch: Batch, has_decodes: Array) -> None:
        place, has_tokens = self.turn % self.in_flight, batch.decodes + batch.chunks > 0
        stages_s, free_s, token_s = self.cost.stages_s(batch, self.in_flight), self.stage_free_s[0], self.token_s(place)
        # With async scheduling a decode is in every step, and the first stage waits for its token from the last.
        passed_s = [jnp.where(self.is_async & has_decodes, jnp.maximum(self.start_s, self.end_s), self.start_s)]
        for stage in range(self.in_flight):
            passed_s.append(jnp.maximum(passed_s[-1], free_s[stage]) + stages_s[stage])
        self.stage_free_s[0] = jnp.where(has_tokens, jnp.stack(passed_s[1:]), free_s)
        self.open_end_s = jnp.where(has_tokens, passed_s[-1], jnp.maximum(self.end_s, self.planned_s))
        self.steps, self.first_s = 1, jnp.where(token_s > -jnp.inf, self.open_end_s - token_s, 0.0)
        self.busy_s += jnp.where(has_tokens, jnp.mean(stages_s), 0.0)
        self.returns_s[place] = self.open_end_s
        self.planned_s = jnp.maximum(self.planned_s, self.returns_s[(place + 1) % self.in_flight])

    def end(self) -> None:
        self.end_s = self.open_end_s

    def token_s(self, lane: Array) -> Array:
        return self.end_s if self.is_async else self.returns_s[lane]


def after_steps(batch: Batch, steps: Array | int) -> Batch:
    """The same requests, `steps` tokens further on. A dummy decode has no context, and gains none."""
    growing = jnp.where(batch.context_sum > 0, batch.decodes, 0)
    return batch._replace(
        context_sum=batch.context_sum + steps * growing,
        context_max=batch.context_max + steps * jnp.minimum(growing, 1),
    )
