"""Slopes over a few percent, from exact runs on either side."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.serving.experiment import Experiment
from jaxsim.serving.statistics import mean, ratio
from jaxsim.workload import Column

WINDOW = 0.04


def at_rate(experiment: Experiment, rate: Array) -> Experiment:
    return experiment._replace(workload=replace(experiment.workload, arrival_s=experiment.workload.arrival_s / rate))


def wide_slope(
    value: Float[Array, ""], sides: Float[Array, "2 *directions"], window: ArrayLike = WINDOW
) -> Float[Array, "*directions"]:
    """For a relative change. Near saturation latencies grow by factors, so the logarithm's slope is the steady one."""
    positive = (value > 0) & jnp.all(sides > 0, axis=0)
    below, above = jnp.where(positive, value * jnp.log(jnp.where(positive, sides, 1.0)), sides)
    return (above - below) / (2 * window)


def rate_change(experiment: Experiment, arrival_change_s: Float[Column, " n"]) -> Float[Array, ""]:
    """The relative rise in the arrival rate that is nearest to a change in the arrival times."""
    served, arrival_s = experiment.served, jnp.asarray(experiment.workload.arrival_s)
    since_first_s = arrival_s - arrival_s[jnp.argmax(served)]  # Exactly 0 if all come at once.
    centred_s = jnp.where(served, since_first_s - mean(since_first_s, served), 0.0)
    return -jnp.sum(centred_s * arrival_change_s) * ratio(1.0, jnp.sum(centred_s**2))
