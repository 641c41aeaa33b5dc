"""An experiment's outcome, with the rule that differentiates it."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsim.kernel import opaque
from jaxsim.serving.buckets import bucket
from jaxsim.serving.derivative.load import corrections_by_request, load_change, slopes_in_rate
from jaxsim.serving.derivative.replay import Replay
from jaxsim.serving.derivative.steps import BLOCK_ROWS, gap_changes, step_changes_s
from jaxsim.serving.engine import Run
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Summary, Times, gap_spread

_OVERFLOW = (
    "The run is too long for the log that its derivative needs. Simulate it once without differentiating, "
    "then pass simulate(..., log_rows=int(result.log_rows))."
)


class Outcome(NamedTuple):
    times: Times
    summary: Summary
    counts: dict[str, Any]  # Whole numbers, which have no derivative.


def outcome(experiment: Experiment, log_rows: int, may_overflow: bool) -> Outcome:
    """`log_rows` matters only when differentiating. The check for overflow is a callback, which JAX cannot cache."""
    return _compiled_outcome(experiment, bucket(max(log_rows, 8 * BLOCK_ROWS)), may_overflow)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _outcome(experiment: Experiment, log_rows: int, may_overflow: bool) -> Outcome:
    # Under a user's `jit` the trace is often a constant, and XLA would take seconds to sum it while compiling.
    experiment = opaque(experiment)
    return _outcome_of(experiment, experiment.run())


@_outcome.defjvp
def _outcome_jvp(
    log_rows: int, may_overflow: bool, primals: tuple[Experiment], tangents: tuple[Experiment]
) -> tuple[Outcome, Outcome]:
    experiment = opaque(eqxi.nondifferentiable(primals[0], msg="jaxsim.simulate has first derivatives only."))
    (change,) = tangents
    run = experiment.run(log_rows)
    log, times, itl, result = run.log, times_of(run), gap_spread(run.gaps), _outcome_of(experiment, run)
    assert log is not None
    if may_overflow:
        log = log._replace(event_count=eqx.error_if(log.event_count, run.log_rows > log_rows, _OVERFLOW))
    replay = Replay(experiment, run, log)

    def summary_change(*changes: Any) -> Summary:
        smooth = jax.jvp(experiment.summary, (times, itl, experiment.slo), changes)[1]
        return _zeros(experiment.cache_summary(run)) | smooth

    at_higher_rate = replay.changes(-experiment.workload.arrival_s, None)
    replayed = summary_change(at_higher_rate, _zeros(itl), _zeros(experiment.slo))
    missed = jax.tree.map(jnp.subtract, slopes_in_rate(experiment, result.summary), replayed)

    step_change_s = step_changes_s(experiment.cost, change.cost, experiment.scheduler, log)
    times_change = replay.changes(change.workload.arrival_s, step_change_s)
    changed = summary_change(times_change, gap_changes(itl, step_change_s, log), change.slo)
    load = load_change(experiment, log, change.workload.arrival_s, step_change_s)
    corrections = {
        name: missed[name] * load.felt_by(name, value, replayed[name], changed[name])
        for name, value in result.summary.items()
    }
    by_request = corrections_by_request(experiment, times, at_higher_rate, corrections)
    times_change, changed = jax.tree.map(jnp.add, (times_change, changed), (by_request, corrections))
    return result, Outcome(times_change, changed, _zeros(result.counts))


_compiled_outcome = jax.jit(_outcome, static_argnums=(1, 2))


def _outcome_of(experiment: Experiment, run: Run) -> Outcome:
    workload = experiment.workload
    context = jnp.max(experiment.served * (workload.prompt_tokens + workload.output_tokens - 1))
    counts = {
        "totals": experiment.counts(run),
        "requests": (experiment.failure, run.cached_tokens, run.preemptions, run.load.reshape(-1, 2, 3)),
        "largest": jnp.append(context, run.largest_batch),
        "log_rows": run.log_rows,
    }
    return Outcome(times_of(run), experiment.measure(run), counts)


def _zeros(values: Any) -> Any:
    def zero_tangent(value: Array) -> Any:
        return jnp.zeros_like(value) if eqx.is_inexact_array(value) else np.zeros(value.shape, jax.dtypes.float0)

    return jax.tree.map(zero_tangent, values)
