"""The highest request rate that meets the SLOs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated
from jaxsim.serving.operating_cost import operating_cost_summary
from jaxsim.serving.rate_search import Bisection, Problem, search_rate, sent_rate
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.simulation import check_arguments
from jaxsim.serving.slo_limits import check_steady, is_steady, slo_limits_of
from jaxsim.serving.statistics import Slo, Summary
from jaxsim.workload import Workload


class Capacity(Module):
    """The highest rate that a deployment can serve within its limits.

    Attributes:
        request_rate: That rate, in requests per second. It is 0 if a limit is broken even when nearly idle.
        rate_scale: The same as a multiple of the workload's own rate, for `workload.at_rate`.
        summary: The statistics at that rate or, if it is 0, when nearly idle. Their derivatives include the rate's.
        is_steady: Whether the workload is long enough for the answer to mean anything.
        binding: The index in `limits` of `limited_by`.
        limits: The names of the limits, and last "throughput".
    """

    request_rate: Float[Array, ""]
    rate_scale: Float[Array, ""]
    summary: Summary
    is_steady: Bool[Array, ""]
    binding: Int[Array, ""]
    limits: tuple[str, ...] = eqx.field(static=True)

    @property
    def limited_by(self) -> str:
        """The limit that a higher rate breaks, or "throughput" if the queue would grow without end first."""
        return self.limits[int(self.binding)]


def capacity(
    deployment: Deployment | Disaggregated,
    workload: Workload,
    slo: Slo | None = None,
    *,
    attainment: ArrayLike = 0.9,
    log_rows: int | None = None,
    **limits: Any,
) -> Capacity:
    """Find the highest request rate at which a deployment keeps up with a workload, within limits on latency.

    It works under `jit`, `vmap` and `grad`, where nothing can be refused: a workload that is too short then has
    `is_steady` false, and one whose requests fail has the rate 0.

    Args:
        deployment: From `deploy` or `disaggregate`.
        workload: An open loop, which is sped up or slowed down as a whole.
        slo: Limits on each request's latencies. By default, none.
        attainment: The share of the requests that must meet `slo`. By default 0.9.
        log_rows: As in `simulate`.
        **limits: Upper limits on statistics, in milliseconds, such as `p99_ttft_ms=500`. A name is `mean`, `median`,
            `p90`, `p95` or `p99`, then `ttft`, `tpot`, `itl` or `e2el`, then `ms`, joined by underscores.

    Returns:
        The rate to within 0.25%, the limit that sets it, and the statistics at that rate.

    Raises:
        InputError: If the workload has no rate, is too short to show a steady state, or has requests that fail.
    """
    check_arguments(deployment, workload, slo)
    problem = Problem(deployment.cluster(), workload, slo_limits_of(slo, attainment, limits))
    found = capacity_of(problem, checked_search(problem, log_rows))
    if not isinstance(found.request_rate, Tracer):
        check_steady(len(workload), float(found.request_rate), float(found.summary["mean_e2el_ms"]) / 1e3)
    summary = found.summary | operating_cost_summary(deployment.upkeep(), found.summary["output_throughput"])
    return eqx.tree_at(lambda each: each.summary, found, summary)


def capacity_of(problem: Problem, search: Bisection) -> Capacity:
    """The answer of a finished search."""
    scale = jnp.exp(search.meets)
    rate = scale * sent_rate(problem.workload)
    steady = is_steady(len(problem.workload), rate, search.summary["mean_e2el_ms"] / 1e3)
    return Capacity(rate, scale, search.summary, steady, search.binding, (*problem.slo_limits.names, "throughput"))


def checked_search(problem: Problem, log_rows: int | None = None) -> Bisection:
    """`search_rate`, refusing a workload that has no rate or whose requests fail."""
    check_open_loop(problem.workload)
    search = search_rate(problem, log_rows)
    if not isinstance(search.failures, Tracer) and search.summary["failed"]:
        causes = ", ".join(f"{search.failures[c]:,} as {c.reason}" for c in Failure if c and search.failures[c])
        raise InputError(f"Requests fail at any rate: {causes}. `jaxsim simulate` gives the remedies.")
    return search


def check_open_loop(workload: Workload) -> None:
    """Refuse a workload that has no rate to vary."""
    if not isinstance(workload.max_concurrency, Tracer) and workload.max_concurrency:
        raise InputError("A closed loop sets its own rate, so it has no capacity. Leave --max-concurrency out.")
    if not isinstance(workload.arrival_s, Tracer) and workload.arrival_s.min() == workload.arrival_s.max():
        raise InputError("All the requests arrive at once, so they have no rate. Give a --request-rate.")
