"""The schedule's linear response to longer steps and shifted arrivals.

With the schedule held fixed, a longer step would delay everything after it. In truth a request that arrives later
just joins an earlier step. So the step counter gets a derivative too: `shift` is by how many steps the current
point of the run moves, and `delay_s` by how much time. Each request keeps the shift that it started decoding with.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.event_loop import recur, tabulate
from jaxsim.serving.derivative.steps import batch_of, turns_of
from jaxsim.serving.engine import Run
from jaxsim.serving.engine.schedule_log import Event, ScheduleLog, Turn
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Times, ratio
from jaxsim.workload import Column

# A change of a few percent reorders finishes, so a freed place is as if from a blend of the last few.
_BLEND = 0.3
_ROUNDING_S = 1e-9
# Step cost rises in stairs. A sequence's share is the slope over this fraction of the batch, and a graph's width.
_SLOPE_WINDOW, _SLOPE_WINDOW_SEQUENCES = 0.25, 4


class Rule(NamedTuple):
    """What one event does. All are 0 for a first token, which only reads the delay."""

    # Admission on arrival: the delay becomes the arrival's, by adding or dropping decode steps.
    follows_arrival: Array | float = 0.0
    steps_per_s: Array | float = 0.0
    # Admission into a freed place: the shift becomes that of the finishes, at the price of a decode step each.
    follows_finish: Array | float = 0.0
    decode_step_s: Array | float = 0.0
    forgets_finishes: Array | float = 0.0
    # A finish: a request with a larger shift stays longer, at its own pace, and the others pay for its share.
    pace_s: Array | float = 0.0
    share_s: Array | float = 0.0
    blend: Array | float = 0.0


def _update(coefficients: Array, state: tuple, own_shift: Array, inputs: Array) -> tuple[tuple, Array, Array]:
    rule, (delay_s, shift, freed_shift) = Rule(*coefficients), state
    delay_s += inputs[0]
    catch_up_s = rule.follows_arrival * (inputs[1] - delay_s)
    wait_steps = rule.follows_finish * (freed_shift - shift)
    delay_s += catch_up_s + rule.decode_step_s * wait_steps
    shift += rule.steps_per_s * catch_up_s + wait_steps
    late_steps = own_shift - shift
    freed_shift += rule.forgets_finishes * (shift - freed_shift) + rule.blend * (own_shift - freed_shift)
    event_delay_s = delay_s + rule.pace_s * late_steps
    return (delay_s + rule.share_s * late_steps, shift, freed_shift), shift, jnp.stack([event_delay_s, delay_s])


class Replay:
    def __init__(self, experiment: Experiment, run: Run, log: ScheduleLog) -> None:
        self.experiment, self.run, self.log = experiment, run, log
        shape = len(run.sent_s), len(Event), len(Rule._fields)
        self.received_s = run.sent_s + experiment.front_end_s()
        self.rules = tabulate(_rules, shape, experiment.requests, experiment, run, log, self.received_s + _ROUNDING_S)

    def changes(self, arrival_change_s: Float[Column, " n"], step_change_s: Float[Array, " rows"] | None) -> Times:
        """The tangents of the requests' times, given those of their arrivals and of each turn's mean step."""
        run, log, wanted_s = self.run, self.log, jnp.asarray(arrival_change_s)
        elapsed_s = jnp.zeros(log.event_turns.shape)
        if step_change_s is not None:
            turn = turns_of(log.turns)
            next_event = log.events.at[turn.events_before].get(mode="clip")
            elapsed_s = jax.ops.segment_sum(turn.steps * step_change_s, next_event, elapsed_s.size).reshape(-1, 3)
            # On average the wait for a decode step to end stretches as that step does.
            wait_steps = (run.scheduled_s - self.received_s) * self.rules[
                :, Event.ADMITTED, Rule._fields.index("steps_per_s")
            ]
            wanted_s += wait_steps * step_change_s[jnp.maximum(log.event_turns[:, Event.ADMITTED] - 1, 0)]
        inputs = jnp.stack([elapsed_s, jnp.broadcast_to(wanted_s[:, None], elapsed_s.shape)], -1)
        scheduled_s, first_token_s, finish_s = recur(_update, 3, inputs, self.rules, log.events, log.event_count)[
            ..., 0
        ].T
        held_back = run.sent_s > self.experiment.workload.arrival_s
        return Times(
            jnp.where(held_back, finish_s[log.sent_after], arrival_change_s), scheduled_s, first_token_s, finish_s
        )


def _rules(
    read: Callable[..., Array], request: Array, experiment: Experiment, run: Run, log: ScheduleLog, received_s: Array
) -> Array:
    """The `Rule` of each of a request's events."""
    sent_s, scheduled_s, first_token_s, finish_s = (read(times_s, request) for times_s in times_of(run))
    (pool,) = experiment.cluster.pools
    turn_before_admission, _, last_turn = jnp.maximum(read(log.event_turns, request) - 1, 0)

    def step_s(turn: Turn, chunk_s: Array | float, decodes: Array) -> Array:
        return pool.cost.step_s(batch_of(turn._replace(decodes=decodes), chunk_s, pool.scheduler))

    def admission() -> Rule:
        before = turns_of(read(log.turns, turn_before_admission))
        opens_step = read(log.opens_step, request) > 0
        held_back = sent_s > read(experiment.workload.arrival_s, request)  # By a closed loop.
        woke_engine = opens_step & ~held_back & (scheduled_s <= read(received_s, request))
        waited = ((before.blocked > 0) | held_back) & ~woke_engine
        # An arrival during a prefill keeps its place behind it. Only decode steps can be added or dropped.
        among_decodes = _only_decodes(before)
        if pool.scheduler.async_scheduling:
            among_decodes &= (before.steps > 1) | _only_decodes(turns_of(read(log.turns, turn_before_admission - 1)))
        joins_decodes = opens_step & among_decodes & ~waited
        decodes = before._replace(chunks=0 * before.chunks, prefill_tokens=0 * before.chunks)
        return Rule(
            follows_arrival=woke_engine | joins_decodes,
            steps_per_s=ratio(joins_decodes, read(log.turn_times_s, turn_before_admission)[0].astype(float)),
            follows_finish=opens_step & waited,
            decode_step_s=step_s(decodes, 0.0, jnp.maximum(before.decodes, 1)),
            forgets_finishes=~waited,
        )

    def finish() -> Rule:
        turn, chunk_s = turns_of(read(log.turns, last_turn)), read(log.turn_times_s, last_turn)[1]
        window = (_SLOPE_WINDOW * turn.decodes).astype(int) + _SLOPE_WINDOW_SEQUENCES
        fewer, more = jnp.maximum(turn.decodes - window, 1), turn.decodes + window
        return Rule(
            pace_s=ratio(finish_s - first_token_s, read(experiment.workload.output_tokens, request) - 1),
            share_s=(step_s(turn, chunk_s, more) - step_s(turn, chunk_s, fewer)) / (more - fewer),
            blend=_BLEND,
        )

    return jnp.array([admission(), Rule(), finish()], float)


def _only_decodes(turn: Turn) -> Array:
    return (turn.chunks == 0) & (turn.decodes > 0)
