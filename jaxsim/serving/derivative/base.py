"""The interface of a method of differentiating a run, and what the methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsim.serving.engine_core import Run
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Slo, Spread, Summary, Times, itl_spread, mean, ratio
from jaxsim.workload import Column

WINDOW = 0.04  # Slopes are measured over this relative change on either side.


class Linearised(NamedTuple):
    """A run and its statistics, with their tangents."""

    run: Run
    summary: Summary
    times_change: Times
    summary_change: Summary


@dataclass(frozen=True)
class Derivative(ABC):
    """A method of differentiating a run. It is static: each distinct instance compiles a program of its own.

    Attributes:
        log_rows: The rows of schedule log that it sets aside. It is wrong for a run whose `log_rows` are more.
    """

    log_rows: int = 0

    @abstractmethod
    def run(self, experiment: Experiment) -> Run:
        """The run alone, for when no derivative is asked for."""

    @abstractmethod
    def jvp(self, experiment: Experiment, change: Experiment) -> Linearised:
        """The run, and its response to a change of the step costs, the KV transfers and the arrival times.

        The tangents are linear in `change`, so that JAX can transpose them. They leave out the changes of the SLO and
        of the front ends, which need no schedule.
        """


def stacked_jvp(function: Callable[[Any], Any], point: Any, directions: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`jax.jvp` along several directions at once, evaluating `function` itself only once.

    Args:
        function: Takes one pytree.
        point: Its argument.
        directions: A pytree like `point`, with a leading axis on each leaf that varies and None for the others.
        has_aux: As in `jax.jvp`.

    Returns:
        The value, its tangents along a leading axis and, with `has_aux`, the auxiliary value.
    """
    varies = jax.tree.map(lambda leaf: leaf is not None, directions, is_leaf=lambda leaf: leaf is None)
    varied, fixed = eqx.partition(point, varies)

    def along(direction: Any) -> tuple[Any, ...]:
        return jax.jvp(lambda varied: function(eqx.combine(varied, fixed)), (varied,), (direction,), has_aux=has_aux)

    return jax.vmap(along, out_axes=(None, 0, None) if has_aux else (None, 0))(directions)


def summary_change(
    experiment: Experiment, run: Run, times: Times, itl: Spread | None = None, slo: Slo | None = None
) -> Summary:
    """The tangent of the statistics, given those of the requests' times, the ITLs and the SLO. None is no change."""
    spread = itl_spread(run.itl)
    tangents = times, zero_tangent(spread) if itl is None else itl, zero_tangent(experiment.slo) if slo is None else slo
    _, change = jax.jvp(experiment.timing_summary, (times_of(run), spread, experiment.slo), tangents)
    return zero_tangent(experiment.cache_summary(run)) | change


def zero_tangent(values: Any) -> Any:
    def zero(value: Any) -> Any:
        return jnp.zeros_like(value) if eqx.is_inexact_array(value) else np.zeros(value.shape, jax.dtypes.float0)

    return jax.tree.map(zero, values)


def at_rate(experiment: Experiment, rate: Array) -> Experiment:
    """The same experiment, with its requests arriving `rate` times as fast."""
    return experiment._replace(workload=replace(experiment.workload, arrival_s=experiment.workload.arrival_s / rate))


def central_slope(
    value: Float[Array, ""], sides: Float[Array, "2 *directions"], window: ArrayLike = WINDOW
) -> Float[Array, "*directions"]:
    """The slope of a statistic in the logarithm of an input, from its values at `1 - window` and `1 + window`."""
    # Near saturation latencies grow by factors, so the logarithm's slope is the steady one.
    positive = (value > 0) & jnp.all(sides > 0, axis=0)
    below, above = jnp.where(positive, value * jnp.log(jnp.where(positive, sides, 1.0)), sides)
    return (above - below) / (2 * window)


def rate_change(experiment: Experiment, arrival_change_s: Float[Column, " n"]) -> Float[Array, ""]:
    """The relative rise in the arrival rate that best fits a change in the arrival times."""
    served, arrival_s = experiment.served, jnp.asarray(experiment.workload.arrival_s)
    since_first_s = arrival_s - arrival_s[jnp.argmax(served)]  # Exactly 0 if all come at once.
    centred_s = jnp.where(served, since_first_s - mean(since_first_s, served), 0.0)
    return -jnp.sum(centred_s * arrival_change_s) * ratio(1.0, jnp.sum(centred_s**2))
