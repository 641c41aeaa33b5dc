"""The fewest GPUs that carry a given load."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxsim.errors import InputError
from jaxsim.serving.capacity import capacity_of, checked_search
from jaxsim.serving.cluster import MAX_RANKS
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.rate_search import AT_ONCE, Problem, saturated_rate, sent_rate
from jaxsim.serving.serve import serve
from jaxsim.serving.slo_limits import SloLimits, check_steady, slo_limits_of
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload


def fewest_gpus(
    deployments: Deployment | Iterable[Deployment],
    workload: Workload,
    slo: Slo | None = None,
    *,
    attainment: ArrayLike = 0.9,
    **limits: Any,
) -> Deployment:
    """Find the fewest replicas that carry a workload at its own rate, within limits on latency.

    Args:
        deployments: A deployment of one pool, or several to choose from, such as one for each tensor-parallel size.
        workload: An open loop.
        slo: Limits on each request's latencies. By default, none.
        attainment: The share of the requests that must meet `slo`. By default 0.9.
        **limits: Upper limits on statistics, in milliseconds, such as `p99_ttft_ms=500`. A name is `mean`, `median`,
            `p90`, `p95` or `p99`, then `ttft`, `tpot`, `itl` or `e2el`, then `ms`, joined by underscores.

    Returns:
        The deployment that needs the fewest GPUs, or the cheapest of several such, with its `replicas` set.

    Raises:
        InputError: If no number of replicas keeps the limits, or `capacity` would refuse the workload.
    """
    given: list[Any] = list(deployments) if isinstance(deployments, Iterable) else [deployments]
    if not given or not all(isinstance(each, Deployment) for each in given):
        raise InputError('Give deployments of one pool. To size two pools, optimize a study with minimize = "gpus".')
    slo_limits, sized, broken = slo_limits_of(slo, attainment, limits), [], set()
    for deployment in given:
        problem = Problem(_with_replicas(deployment, 1).cluster(), workload, slo_limits)
        alone = capacity_of(problem, checked_search(problem))
        if alone.rate_scale > 0:
            sized.append(_sized(deployment, workload, slo_limits, math.ceil(1 / float(alone.rate_scale))))
        else:
            broken.add(alone.limited_by)
    if not sized:
        raise InputError(
            f"No number of replicas will do: {' or '.join(sorted(broken))} is out of bounds even when nearly idle. "
            "Loosen the limit, or choose a faster GPU or a larger --tensor-parallel-size."
        )
    return min(sized, key=lambda each: (each.gpus, _usd_per_hour(each)))


def _usd_per_hour(deployment: Deployment) -> float:
    """Its price, which is infinite if unknown so that it loses a tie."""
    usd_per_hour = deployment.upkeep().usd_per_hour
    return math.inf if usd_per_hour is None else np.asarray(usd_per_hour).item()


def _sized(deployment: Deployment, workload: Workload, slo_limits: SloLimits, guess: int) -> Deployment:
    """The deployment with just enough replicas, found by doubling steps from `guess` and then by bisection."""
    rate, most = float(sent_rate(workload)), min(len(workload), MAX_RANKS // deployment.parallelism.data)
    too_few, enough, replicas, step = 0, most + 1, min(guess, most), 1
    while enough - too_few > 1:
        cluster = _with_replicas(deployment, replicas).cluster()
        summary = serve(cluster, workload, slo_limits.slo).summary
        is_within = np.all(slo_limits.excess(summary) <= 0)
        if is_within and saturated_rate(serve(cluster, workload.at_rate(AT_ONCE), slo_limits.slo)) >= rate:
            enough, latency_s = replicas, float(summary["mean_e2el_ms"]) / 1e3
        else:
            too_few = replicas
        further = replicas + (-step if replicas == enough else step)
        replicas, step = further if too_few < further < enough else (too_few + enough) // 2, 2 * step
    if enough > most:
        raise InputError(f"Even {most:,} replicas break a limit. Loosen it, or give more requests with --num-prompts.")
    check_steady(len(workload), rate, latency_s)
    return _with_replicas(deployment, enough)


def _with_replicas(deployment: Deployment, replicas: int) -> Deployment:
    gpus: Any = np.maximum(deployment.fabric.gpus, replicas * deployment.parallelism.gpus)
    return dataclasses.replace(deployment, replicas=replicas, fabric=dataclasses.replace(deployment.fabric, gpus=gpus))
