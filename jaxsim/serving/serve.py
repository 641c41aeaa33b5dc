"""Running a cluster: checking and padding what goes in, and unpadding what comes out."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxsim.errors import InputError
from jaxsim.serving.buckets import padded_in_send_order, resized
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.derivative import Outcome, log_rows_for, outcome
from jaxsim.serving.experiment import Experiment
from jaxsim.serving.result import Largest, Result
from jaxsim.serving.scheduler import Failure, Scheduler
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload

_SETTING_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64}


def serve(
    cluster: Cluster,
    workload: Workload,
    slo: Slo | None = None,
    *,
    log_rows: int | None = None,
    may_overflow: bool = True,
) -> Result:
    """`simulate` for costs that are already tables, or any pytrees with the methods of a `StepCost`."""
    (pool,) = cluster.pools
    if pool.room != (1, 1) or pool.stages > 1:
        raise InputError("Several ranks or stages are not modelled.")
    cost, scheduler = pool.cost, pool.scheduler
    scheduler.check()
    _check_supported(scheduler, workload, slo)
    if log_rows is None:
        log_rows = log_rows_for(scheduler, workload)
    # Fixed types, so that a Python number and an array of it share one compilation.
    scheduler = jax.tree.map(lambda value: _typed(value, _SETTING_TYPES[jnp.result_type(value).kind]), scheduler)
    slo = jax.tree.map(lambda limit_s: _typed(limit_s, np.float64), slo)
    padded = padded_in_send_order(workload, with_prefixes=scheduler.enable_prefix_caching)
    experiment = Experiment(cost, scheduler, padded, _typed(len(workload), np.int64), slo)
    return _result(outcome(experiment, log_rows, may_overflow), scheduler, workload)


def _typed(value: Any, dtype: type) -> Any:
    return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)


def _check_supported(scheduler: Scheduler, workload: Workload, slo: Slo | None) -> None:
    shares_prefixes = scheduler.enable_prefix_caching and workload.prefixes is not None
    if shares_prefixes and scheduler.long_prefill_token_threshold is not None:
        raise InputError(
            "long_prefill_token_threshold is not modelled together with cached shared prefixes. "
            "Leave it off, or turn prefix caching off."
        )
    for limit_s in jax.tree.leaves(slo):
        if not isinstance(limit_s, Tracer) and not 0 < limit_s < math.inf:
            raise InputError(f"An SLO limit is {limit_s} s; give a positive, finite time, or leave it out.")


@jax.jit
def _result(outcome: Outcome, scheduler: Scheduler, workload: Workload) -> Result:
    """Without the padding, and in the user's order."""
    columns = resized((outcome.times, outcome.counts["requests"]), len(workload))
    if workload.send_order is not None:
        place = (
            jnp.zeros_like(workload.send_order).at[workload.send_order].set(jnp.arange(len(workload), dtype="int32"))
        )
        columns = jax.tree.map(lambda column: column[place], columns)
    times, (failure, cached_tokens, preemptions, load) = columns
    served = failure == Failure.NONE
    scheduled_s, first_token_s, finish_s = (jnp.where(served, time_s, jnp.nan) for time_s in times[1:])
    return Result(
        summary=outcome.summary | outcome.counts["totals"],
        arrival_s=jnp.where(served, times.sent_s, workload.arrival_s),
        scheduled_s=scheduled_s,
        first_token_s=first_token_s,
        finish_s=finish_s,
        prompt_tokens=jnp.asarray(workload.prompt_tokens),
        output_tokens=jnp.asarray(workload.output_tokens),
        failure=failure,
        cached_tokens=cached_tokens,
        preemptions=preemptions,
        load=load,
        usable_blocks=jnp.asarray(scheduler.num_gpu_blocks - 1),
        largest=Largest(*outcome.counts["largest"]),
        log_rows=outcome.counts["log_rows"],
    )
