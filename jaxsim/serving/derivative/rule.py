"""An experiment's outcome, with the rule that differentiates it."""

from functools import partial
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxsim.event_loop import opaque
from jaxsim.programs import KeptJit, allow_as_outputs
from jaxsim.serving.buckets import bucket
from jaxsim.serving.derivative.probes import Probes
from jaxsim.serving.derivative.replayed import Replayed
from jaxsim.serving.derivative.steps import BLOCK_ROWS
from jaxsim.serving.derivative.tangents import summary_change, zeros
from jaxsim.serving.engine import Run
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.result import Largest, Use
from jaxsim.serving.statistics import Summary, Times, gap_spread


class RequestCounts(NamedTuple):
    """As in `Result`."""

    failure: Int[Array, " n"]
    cached_tokens: Int[Array, " n"]
    preemptions: Int[Array, " n"]
    load: Int[Array, "n 2 3"]
    ranks: tuple[Int[Array, " n"] | None, ...]
    handover_ns: Int[Array, " n"] | None


class Counts(NamedTuple):
    """Whole numbers, which have no derivative."""

    totals: Summary
    requests: RequestCounts
    use: tuple[Use, ...]
    largest: Largest
    log_rows: Int[Array, ""]


class Outcome(NamedTuple):
    times: Times
    summary: Summary
    counts: Counts


def outcome(experiment: Experiment, log_rows: int, may_overflow: bool) -> Outcome:
    """`log_rows` matters only when differentiating. The check for overflow is a callback, which JAX cannot cache."""
    return _compiled_outcome(experiment, log_rows=bucket(max(log_rows, 8 * BLOCK_ROWS)), may_overflow=may_overflow)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _outcome(experiment: Experiment, log_rows: int, may_overflow: bool) -> Outcome:
    # Under a user's `jit` the trace is often a constant, and XLA would take seconds to sum it while compiling.
    experiment = opaque(experiment)
    run = experiment.run()
    return Outcome(times_of(run), experiment.measure(run), _counts(experiment, run))


@_outcome.defjvp
def _outcome_jvp(
    log_rows: int, may_overflow: bool, primals: tuple[Experiment], tangents: tuple[Experiment]
) -> tuple[Outcome, Outcome]:
    experiment = opaque(eqxi.nondifferentiable(primals[0], msg="jaxsim.simulate has first derivatives only."))
    (change,) = tangents
    response = Replayed(experiment, log_rows, may_overflow) if experiment.cluster.is_one_engine else Probes(experiment)
    run, counts = response.run, _counts(experiment, response.run)
    # Time in a front end only puts off everything that follows.
    delay_s = jax.jvp(Experiment.front_end_s, (experiment,), (change,))[1]
    delayed = Times(jnp.zeros_like(delay_s), delay_s, delay_s, delay_s)
    direct = delayed, summary_change(experiment, run, delayed, zeros(gap_spread(run.gaps)), change.slo)
    times_change, changed = jax.tree.map(jnp.add, response.changes(change), direct)
    return Outcome(times_of(run), response.summary, counts), Outcome(times_change, changed, zeros(counts))


_compiled_outcome = KeptJit(_outcome, "log_rows", "may_overflow")
allow_as_outputs(Outcome, Times, Counts, RequestCounts, Use, Largest)


def _counts(experiment: Experiment, run: Run) -> Counts:
    workload = experiment.workload
    context = jnp.max(experiment.served * (workload.prompt_tokens + workload.output_tokens - 1))
    handover_ns = None if run.prefilled_s is None else _nanoseconds(run.first_token_s - run.prefilled_s)
    ranks, load = tuple(use.rank for use in run.pools), run.load.reshape(-1, 2, 3)
    use = tuple(
        Use(
            jnp.multiply(pool.engines, pool.ranks),
            jnp.asarray(pool.scheduler.num_gpu_blocks - 1),
            _nanoseconds(each.busy_s),
            each.peak_blocks,
            each.free_blocks,
        )
        for pool, each in zip(experiment.cluster.pools, run.pools, strict=True)
    )
    requests = RequestCounts(experiment.failure, run.cached_tokens, run.preemptions, load, ranks, handover_ns)
    return Counts(experiment.counts(run), requests, use, Largest(context, *run.largest_batch), run.log_rows)


def _nanoseconds(time_s: Array) -> Array:
    return jnp.round(1e9 * time_s).astype(jnp.int64)
