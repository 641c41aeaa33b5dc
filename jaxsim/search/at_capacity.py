"""Studies in which each design runs at the highest rate that keeps the constraints on latency."""

import math

from jaxsim.errors import InputError
from jaxsim.search.study import Study
from jaxsim.serving.capacity import capacity_of
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.operating_cost import OperatingCost, per_resource
from jaxsim.serving.rate_search import Problem, search_rate
from jaxsim.serving.slo_limits import LATENCIES, SloLimits, slo_limits_of
from jaxsim.serving.statistics import Slo, Summary
from jaxsim.workload import Workload

TOO_SHORT = "The load is too short to show this design's capacity. Give more requests, with num-prompts or a trace."


def is_at_capacity(study: Study) -> bool:
    """If it says so, or names a metric of capacity."""
    metrics = [*(metric for metric, _ in study.objectives), *study.constraints]
    is_named = any(isinstance(metric, str) and metric.startswith("capacity") for metric in metrics)
    if "at_capacity" in study.variables.keys() | study.by_gpu.keys():
        raise InputError("at-capacity must be true or false for the whole study.")
    is_at = study.kind == "serving" and study.fixed.get("at_capacity", is_named)
    if is_at and (study.values("max_concurrency") or study.variables.keys() & {"rate_scale", "request_rate"}):
        raise InputError("At its capacity, a design sets its own rate. Vary no rate, and leave max-concurrency out.")
    return is_at


def rate_limits(study: Study) -> dict[str, float]:
    """The constraints that set the rate: each upper limit on a latency, and a lower one on the attainment."""
    bounds = study.constraints
    limits = {name: bounds[name].max for name in LATENCIES if name in bounds}
    limits |= {"slo_attainment": bounds["slo_attainment"].min} if "slo_attainment" in bounds else {}
    return {name: limit for name, limit in limits.items() if math.isfinite(limit)}


def slo_limits_in(limits: dict[str, float], slo: Slo | None) -> SloLimits:
    """An SLO without a constraint on its attainment is held for 90% of the requests."""
    latencies = {name: limit for name, limit in limits.items() if name in LATENCIES}
    return slo_limits_of(slo, limits.get("slo_attainment", 0.9), latencies)


def summary_at_capacity(
    cluster: Cluster, operating_cost: OperatingCost, workload: Workload, slo_limits: SloLimits
) -> Summary:
    """Per dollar, the capacity is in requests, and otherwise in requests a second."""
    problem = Problem(cluster, workload, slo_limits)
    search = search_rate(problem)
    found = capacity_of(problem, search)
    ratios = per_resource("capacity", found.request_rate, operating_cost)
    own = {"capacity": found.request_rate, "capacity_rate_scale": found.rate_scale, **ratios}
    return found.summary | own | {"failures": search.failures, "is_steady": found.is_steady}
