"""Running a cluster: checking and padding what goes in, and unpadding what comes out."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from jaxsim.errors import InputError
from jaxsim.event_loop import on_chosen_device
from jaxsim.serving.buckets import padded_in_send_order, resized
from jaxsim.serving.cluster import Cluster, KvTransfer, Pool
from jaxsim.serving.derivative import Outcome, log_rows_for, outcome
from jaxsim.serving.experiment import Experiment
from jaxsim.serving.result import Result
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload

MAX_CACHED_PREFIXES = 2**26
_SETTING_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64}


def serve(
    cluster: Cluster,
    workload: Workload,
    slo: Slo | None = None,
    *,
    log_rows: int | None = None,
    may_overflow: bool = True,
) -> Result:
    """`simulate` for costs that are already tables, or any pytrees that act as a `StepCost` does."""
    rows = log_rows if log_rows is not None and cluster.is_one_engine else None

    @on_chosen_device
    def run() -> Result:
        experiment = experiment_of(cluster, workload, slo)
        done = outcome(experiment, log_rows_for(cluster, workload) if rows is None else rows, may_overflow)
        return result_of(done, workload)

    return run()


def experiment_of(cluster: Cluster, workload: Workload, slo: Slo | None) -> Experiment:
    _check(cluster, workload, slo)
    # Fixed types, so that a Python number and an array of it share one compilation.
    cluster = Cluster(tuple(map(_with_fixed_types, cluster.pools)), _padded_transfer(cluster))
    slo = jax.tree.map(lambda limit_s: _typed(limit_s, np.float64), slo)
    with_prefixes = any(pool.scheduler.enable_prefix_caching for pool in cluster.pools)
    return Experiment(cluster, padded_in_send_order(workload, with_prefixes), _typed(len(workload), np.int64), slo)


def _typed(value: Any, dtype: type) -> Any:
    return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)


def _with_fixed_types(pool: Pool) -> Pool:
    settings = {name: getattr(pool, name) for name in ("scheduler", "engines", "ranks")}
    settings = jax.tree.map(lambda value: _typed(value, _SETTING_TYPES[jnp.result_type(value).kind]), settings)
    return replace(pool, router=jax.tree.map(lambda value: _typed(value, np.float64), pool.router), **settings)


def _padded_transfer(cluster: Cluster) -> KvTransfer | None:
    def padded(table: Array) -> Array:
        sizes = zip(np.shape(table), cluster.pools, strict=True)
        return jnp.pad(
            _typed(table, np.float64), [(0, pool.most_ranks - size if size > 1 else 0) for size, pool in sizes]
        )

    return jax.tree.map(padded, cluster.transfer)


def _check(cluster: Cluster, workload: Workload, slo: Slo | None) -> None:
    for pool in cluster.pools:
        scheduler = pool.scheduler
        scheduler.check()
        for holds, remedy in pool.rules(len(workload)):
            if not isinstance(holds, Tracer) and not holds:
                raise InputError(remedy)
        if scheduler.enable_prefix_caching and workload.prefixes is not None:
            _check_prefixes(pool, len(workload.prefixes.parent))
    if cluster.transfer is not None and cluster.pools[0].scheduler.long_prefill_token_threshold is not None:
        raise InputError("long_prefill_token_threshold is not modelled in a prefill pool. Leave it off.")
    for limit_s in jax.tree.leaves(slo):
        if not isinstance(limit_s, Tracer) and not 0 < limit_s < math.inf:
            raise InputError(f"An SLO limit is {limit_s} s; give a positive, finite time, or leave it out.")


def _check_prefixes(pool: Pool, prefixes: int) -> None:
    if pool.scheduler.long_prefill_token_threshold is not None:
        raise InputError(
            "long_prefill_token_threshold is not modelled together with cached shared prefixes. "
            "Leave it off, or turn prefix caching off."
        )
    if pool.most_ranks > 1 and pool.most_ranks * prefixes > MAX_CACHED_PREFIXES:
        raise InputError(
            f"Room for {pool.most_ranks:,} ranks times the trace's {prefixes:,} shared prefixes is over the limit of "
            f"{MAX_CACHED_PREFIXES:,}. Take fewer requests or replicas, or turn prefix caching off."
        )


@jax.jit
def result_of(outcome: Outcome, workload: Workload) -> Result:
    """Without the padding, and in the user's order."""
    counts = outcome.counts
    columns = resized((outcome.times, counts.requests), len(workload))
    if workload.send_order is not None:
        place = (
            jnp.zeros_like(workload.send_order).at[workload.send_order].set(jnp.arange(len(workload), dtype="int32"))
        )
        columns = jax.tree.map(lambda column: column[place], columns)
    times, requests = columns
    served = requests.failure == Failure.NONE
    scheduled_s, first_token_s, finish_s = (jnp.where(served, time_s, jnp.nan) for time_s in times[1:])
    return Result(
        summary=outcome.summary | counts.totals,
        arrival_s=jnp.where(served, times.sent_s, workload.arrival_s),
        scheduled_s=scheduled_s,
        first_token_s=first_token_s,
        finish_s=finish_s,
        prompt_tokens=jnp.asarray(workload.prompt_tokens),
        output_tokens=jnp.asarray(workload.output_tokens),
        **requests._asdict(),
        use=counts.use,
        largest=counts.largest,
        log_rows=counts.log_rows,
    )
