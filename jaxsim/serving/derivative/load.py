"""Correcting the replay by measuring the response to load.

A replay cannot see what a change of a few percent creates: merged prefills, new preemptions, a queue where there was
none. All of these come with load, whichever input brought it. So two more exact runs, at a lower and a higher arrival
rate, measure what the replay misses, and each input gets its share of that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim.serving.derivative.steps import turns_of
from jaxsim.serving.derivative.wide import WINDOW, at_rate, rate_change, wide_slope
from jaxsim.serving.engine.schedule_log import ScheduleLog
from jaxsim.serving.experiment import Experiment
from jaxsim.serving.statistics import Summary, Times, mean, ratio
from jaxsim.workload import Column


def slopes_in_rate(experiment: Experiment, summary: Summary) -> Summary:
    """Each statistic's derivative in the logarithm of the arrival rate, from exact runs on either side."""

    def measure_at(rate: Array) -> Summary:
        shifted = at_rate(experiment, rate)
        return shifted.measure(shifted.run())

    return jax.tree.map(wide_slope, summary, lax.map(measure_at, jnp.array([1 - WINDOW, 1 + WINDOW])))


class LoadChange(NamedTuple):
    """Relative rises in the engine's work and in the arrival rate. Both do the same to a schedule."""

    work: Float[Array, ""]
    rate: Float[Array, ""]

    def felt_by(self, statistic: str, value: Array, by_rate: Array, change: Array) -> Float[Array, ""]:
        """The rise in load that a statistic feels, given the replay's response to the rate and to this change."""
        load = self.work + self.rate
        if not statistic.endswith("_ms"):
            return load
        # A latency feels some work more than other: a tail, that of the prefills. The replay shows by how much, as
        # what the change does beyond an even rise in load, which also stretches the latency with the work.
        beyond = change - value * self.work - by_rate * load
        return load + beyond * ratio(1.0, value + jnp.maximum(by_rate, 0))


def load_change(
    experiment: Experiment,
    log: ScheduleLog,
    arrival_change_s: Float[Column, " n"],
    step_change_s: Float[Array, " rows"],
) -> LoadChange:
    steps = turns_of(log.turns).steps
    work_change = jnp.sum(steps * step_change_s) * ratio(1.0, jnp.sum(steps * log.turn_times_s[:, 0], dtype=float))
    return LoadChange(work_change, rate_change(experiment, arrival_change_s))


def corrections_by_request(experiment: Experiment, times: Times, replayed: Times, corrections: Summary) -> Times:
    """Shares out the corrections of mean TTFT and TPOT, so that the means of the requests' tangents agree."""
    output_tokens, served = experiment.workload.output_tokens, experiment.served
    latencies_s, responses_s = times.latencies_s(output_tokens), replayed.latencies_s(output_tokens)

    def shares_s(name: str, counted: Bool[Array, " n"]) -> Array:
        # Mostly to the requests that already respond to load.
        weight_s = jnp.where(counted, jnp.abs(responses_s[name]) + WINDOW * latencies_s[name], 0.0)
        return ratio(weight_s, mean(weight_s, counted)) * corrections[f"mean_{name}_ms"] / 1e3

    waiting_s = shares_s("ttft", served)
    decoding_s = shares_s("tpot", served & (output_tokens > 1)) * (output_tokens - 1)
    return Times(jnp.zeros_like(waiting_s), waiting_s, waiting_s, waiting_s + decoding_s)
