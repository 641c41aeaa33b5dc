"""A bisection for the highest rate that keeps the SLO limits, and its derivative by the implicit function theorem."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim.arrays import is_traced
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.result import Result
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.serve import serve
from jaxsim.serving.slo_limits import SloLimits
from jaxsim.serving.statistics import Summary, ratio
from jaxsim.workload import Workload

Scalar = Float[Array, ""]
AT_ONCE = 1e12  # A multiple of the rate at which all requests are sent together.
TOLERANCE = 0.0025  # A rate at most this much higher was found to break a limit.
# The rest are in the logarithm of the rate.
_FIRST_STEP = 0.15  # Down from the saturated throughput.
_IDLE = 9.0  # This far below it, the deployment is as good as idle.
_SLOPE_WIDTH = 0.04
_LEAST_SLOPE = 0.01  # Of the binding limit's excess, so that a flat one gives a finite derivative.


class Problem(NamedTuple):
    """A cluster, a workload whose rate is to be found, and the limits that it must keep."""

    cluster: Cluster
    workload: Workload
    slo_limits: SloLimits

    def run(self, log_scale: Any, log_rows: int | None = None) -> Result:
        """Serve the workload at `exp(log_scale)` times its rate."""
        sped_up = dataclasses.replace(self.workload, arrival_s=self.workload.arrival_s / jnp.exp(log_scale))
        return serve(self.cluster, sped_up, self.slo_limits.slo, log_rows=log_rows)


class Bisection(NamedTuple):
    """The state of the search. Each rate is the logarithm of a multiple of the workload's own."""

    trial: Any = math.log(AT_ONCE)  # The next to try. The first sends all at once, to find the ceiling.
    ceiling: Any = math.inf  # The saturated throughput.
    meets: Any = -math.inf  # The highest that has met the limits.
    breaks: Any = math.inf  # The lowest that has broken one.
    binding: Any = 0  # An index into `SloLimits.names`, or one past them for the throughput.
    is_done: Any = False
    failures: Any = None  # By cause.
    summary: Any = None  # At `meets` or, if no rate does, at the lowest tried.


def sent_rate(workload: Workload) -> Scalar:
    """A workload's requests per second. The wait for the first counts as a gap, up to the longest of the others."""
    return _sent_rate(workload.arrival_s, workload.send_order)


@jax.jit
def _sent_rate(arrival_s: Float[Array, " n"], order: Int[Array, " n"] | None) -> Scalar:
    sent_s = arrival_s if order is None else arrival_s[order]
    return len(sent_s) / (sent_s[-1] - sent_s[0] + jnp.clip(sent_s[0], 0, jnp.max(jnp.diff(sent_s), initial=0)))


@jax.jit
def saturated_rate(at_once: Result) -> Scalar:
    """The requests per second of a run with all sent at once, leaving out the time that the last few take to drain."""
    full_until_s = jnp.nanmax(at_once.first_token_s)
    done = jnp.clip(ratio(full_until_s - at_once.scheduled_s, at_once.finish_s - at_once.scheduled_s), 0, 1)
    rate = ratio(jnp.nansum(done), full_until_s - jnp.nanmin(at_once.arrival_s))
    return jnp.fmax(rate, at_once.summary["request_throughput"])


def search_rate(problem: Problem, log_rows: int | None = None) -> Bisection:
    """Bisect for the highest rate that keeps the limits. Of the answer, `meets` and `summary` have derivatives."""
    if is_traced(problem):
        return _traced_search(problem, log_rows=log_rows)
    search = Bisection()
    while not search.is_done:  # On the host, it compiles nothing large that one simulation does not.
        result = problem.run(search.trial)
        search = _advanced(
            _with_arrays(search, result.summary), result, problem.slo_limits, sent_rate(problem.workload)
        )
    return search


def _with_arrays(search: Bisection, shapes: dict[str, Any]) -> Bisection:
    """The state with an array in every field, as a compiled loop needs from the start."""
    if search.summary is not None:
        return search
    summary = {name: np.zeros(each.shape, each.dtype) for name, each in shapes.items()}
    return jax.tree.map(np.asarray, search._replace(failures=np.zeros(len(Failure), int), summary=summary))


@jax.jit
def _advanced(search: Bisection, result: Result, slo_limits: SloLimits, base_rate: Scalar) -> Bisection:
    """The state after the trial that gave `result`."""
    excess = jnp.append(slo_limits.excess(result.summary), 0.0)
    is_first, holds = search.ceiling == math.inf, jnp.all(excess <= 0)
    ceiling = jnp.where(is_first, jnp.log(saturated_rate(result) / base_rate), search.ceiling)
    meets = jnp.where(~is_first & holds, search.trial, search.meets)
    breaks = jnp.where(is_first | holds, search.breaks, search.trial)
    lower = jnp.maximum(2 * breaks - ceiling - _FIRST_STEP, ceiling - _IDLE)
    is_done = (meets == ceiling) | (breaks - meets < TOLERANCE) | (breaks <= ceiling - _IDLE)
    is_kept = holds | (meets == -math.inf)
    return Bisection(
        trial=jnp.where(is_first, ceiling, jnp.where(meets > -math.inf, (meets + breaks) / 2, lower)),
        ceiling=ceiling,
        meets=meets,
        breaks=breaks,
        binding=jnp.where(is_first, len(excess) - 1, jnp.where(holds, search.binding, jnp.argmax(excess))),
        is_done=is_done | (result.summary["failed"] > 0) | ~jnp.isfinite(ceiling),
        failures=jnp.bincount(result.failure, length=len(Failure)),
        summary=jax.tree.map(lambda new, old: jnp.where(is_kept, new, old), result.summary, search.summary),
    )


@eqx.filter_custom_jvp
def _traced_search(problem: Problem, *, log_rows: int | None) -> Bisection:
    def advance(search: Bisection) -> Bisection:
        return _advanced(search, problem.run(search.trial), problem.slo_limits, sent_rate(problem.workload))

    start = _with_arrays(Bisection(), jax.eval_shape(problem.run, 0.0).summary)
    return lax.while_loop(lambda search: ~search.is_done, advance, start)


@_traced_search.def_jvp
def _search_jvp(
    primals: tuple[Problem], tangents: tuple[Problem], *, log_rows: int | None
) -> tuple[Bisection, Bisection]:
    """The binding limit stays just met, so the rate moves by that statistic's change over its slope in the rate."""
    (problem,), found = primals, _traced_search(*primals, log_rows=log_rows)
    is_saturated, is_found = found.meets == found.ceiling, found.meets > -math.inf
    at = jnp.where(is_found, found.meets, found.breaks)

    def measure(problem: Problem, log_scale: Scalar) -> tuple[Scalar, Summary]:
        summary = problem.run(log_scale, log_rows).summary
        shortfall = jnp.log(ratio(sent_rate(problem.workload), summary["request_throughput"]) + 1e-300)
        excess = jnp.append(problem.slo_limits.excess(summary), shortfall)[found.binding]
        return excess, eqx.filter(summary, eqx.is_inexact_array)

    def changes(log_scale: Scalar) -> tuple[Scalar, Summary]:
        _, change = eqx.filter_jvp(lambda problem: measure(problem, log_scale), primals, tangents)
        return change

    sides = lax.map(lambda step: measure(problem, at + step), jnp.array([-_SLOPE_WIDTH, _SLOPE_WIDTH]))
    excess_slope, slopes = jax.tree.map(lambda each: (each[1] - each[0]) / (2 * _SLOPE_WIDTH), sides)
    # The saturated throughput moves as that of the run with all sent at once.
    (_, excess_change), direct = lax.map(changes, jnp.array([at, jnp.where(is_saturated, math.log(AT_ONCE), at)]))
    change = -excess_change * (is_found / jnp.where(is_saturated, 1.0, jnp.maximum(excess_slope, _LEAST_SLOPE)))
    summary = jax.tree.map(lambda own, slope: own[0] + slope * change, direct, slopes)
    no_change = Bisection(**dict.fromkeys(Bisection._fields))
    return found, no_change._replace(meets=change, summary=summary)
