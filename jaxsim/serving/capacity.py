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
from jaxsim.serving.rate_search import Problem, Search, search_rate, sent_rate
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.simulation import check_arguments
from jaxsim.serving.slo_limits import check_steady, is_steady, slo_limits_of
from jaxsim.serving.statistics import Slo, Summary
from jaxsim.workload import Workload


class Capacity(Module):
    """The rate is 0 if a limit is broken even when nearly idle. The summary is then of such a run."""

    request_rate: Float[Array, ""]  # Per second.
    rate_scale: Float[Array, ""]  # For `workload.at_rate`.
    summary: Summary  # Of the run at that rate. Its derivatives include the rate's change.
    is_steady: Bool[Array, ""]  # Whether the workload is long enough for the answer to mean anything.
    binding: Int[Array, ""]  # An index into `limits`.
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
    """The highest rate at which `deployment` keeps up with `workload`, sped up or slowed down, within the limits.

    `limits` are statistics, such as `p99_ttft_ms=500`. With an `slo`, the share `attainment` of the requests must
    meet it too. It works under `jit`, `vmap` and `grad`, where nothing can be refused: a workload that is too short
    has `is_steady` false, and one whose requests fail has the rate 0. `log_rows` is `simulate`'s.
    """
    check_arguments(deployment, workload, slo)
    problem = Problem(deployment.cluster(), workload, slo_limits_of(slo, attainment, limits))
    found = capacity_of(problem, checked_search(problem, log_rows))
    if not isinstance(found.request_rate, Tracer):
        check_steady(len(workload), float(found.request_rate), float(found.summary["mean_e2el_ms"]) / 1e3)
    summary = found.summary | operating_cost_summary(deployment.upkeep(), found.summary["output_throughput"])
    return eqx.tree_at(lambda each: each.summary, found, summary)


def capacity_of(problem: Problem, search: Search) -> Capacity:
    scale = jnp.exp(search.meets)
    rate = scale * sent_rate(problem.workload)
    steady = is_steady(len(problem.workload), rate, search.summary["mean_e2el_ms"] / 1e3)
    return Capacity(rate, scale, search.summary, steady, search.binding, (*problem.slo_limits.names, "throughput"))


def checked_search(problem: Problem, log_rows: int | None = None) -> Search:
    check_open_loop(problem.workload)
    search = search_rate(problem, log_rows)
    if not isinstance(search.failures, Tracer) and search.summary["failed"]:
        causes = ", ".join(f"{search.failures[c]:,} as {c.reason}" for c in Failure if c and search.failures[c])
        raise InputError(f"Requests fail at any rate: {causes}. `jaxsim simulate` gives the remedies.")
    return search


def check_open_loop(workload: Workload) -> None:
    if not isinstance(workload.max_concurrency, Tracer) and workload.max_concurrency:
        raise InputError("A closed loop sets its own rate, so it has no capacity. Leave --max-concurrency out.")
    if not isinstance(workload.arrival_s, Tracer) and workload.arrival_s.min() == workload.arrival_s.max():
        raise InputError("All the requests arrive at once, so they have no rate. Give a --request-rate.")
