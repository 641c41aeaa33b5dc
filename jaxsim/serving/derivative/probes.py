"""A cluster's derivative, from its measured response to a few kinds of change.

Routing has no replay: a step that ends a little later sends requests elsewhere. But whichever input changes, a cluster
mostly feels it as a higher arrival rate, longer decode steps, longer steps with prefill, dearer contexts or longer KV
transfers. Exact runs measure the response to each of those, and autodiff gives how much of each an input brings.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim.module import Module
from jaxsim.serving.cluster import Cluster, KvTransfer, Pool
from jaxsim.serving.derivative.wide import WINDOW, at_rate, rate_change, wide_slope
from jaxsim.serving.engine import Run
from jaxsim.serving.engine.batch_rows import batch_of
from jaxsim.serving.engine.census import Steps
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Summary, Times, ratio
from jaxsim.step import Batch, StepCost

_RATE, _DECODE, _PREFILL, _CONTEXT, _TRANSFER = range(5)
# No one input is all of a step, so steps are stretched by less. Near saturation, more would overstate the slope.
_WINDOWS = np.array([WINDOW, WINDOW / 2, WINDOW / 2, WINDOW, WINDOW])


class _Stretched(Module):
    """Acts as `cost` does, with each kind of step longer by a factor."""

    cost: StepCost
    factors: Float[Array, " kinds"]

    @property
    def front_end_s(self) -> Array:
        return self.cost.front_end_s

    @property
    def front_end_token_s(self) -> Array:
        return self.cost.front_end_token_s

    def chunk_s(self, tokens: Array, cached: Array) -> Array:
        return self.cost.chunk_s(tokens, cached)

    def step_s(self, batch: Batch) -> Array:
        return self._factor(batch) * self.cost.step_s(_with_contexts(batch, self.factors[_CONTEXT]))

    def stages_s(self, batch: Batch, stages: int) -> Array:
        return self._factor(batch) * self.cost.stages_s(_with_contexts(batch, self.factors[_CONTEXT]), stages)

    def _factor(self, batch: Batch) -> Array:
        return jnp.where(batch.chunks > 0, self.factors[_PREFILL], self.factors[_DECODE])


class Probes:
    """The run itself, and its response to each kind of change. One compiled loop serves for all."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        kinds = _TRANSFER + (experiment.cluster.transfer is not None)
        windows = _WINDOWS[:kinds]
        factors = 1 + windows * np.concatenate([-np.eye(kinds), np.eye(kinds), np.zeros((1, kinds))])

        def probe(_: Run, factors: Array) -> tuple[Run, Any]:
            stretched = _stretched(experiment, factors)
            run = stretched.run()
            since_arrival_s = jax.tree.map(lambda time_s: time_s - stretched.workload.arrival_s, times_of(run))
            return run, (stretched.measure(run), since_arrival_s)

        shapes = jax.eval_shape(lambda: _stretched(experiment, jnp.ones(kinds)).run())
        nothing = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        self.run, (summaries, times) = lax.scan(probe, nothing, jnp.asarray(factors))
        self.summary = jax.tree.map(lambda values: values[-1], summaries)
        self.summary_slopes = jax.tree.map(
            lambda each: wide_slope(each[-1], each[:-1].reshape(2, kinds), windows), summaries
        )
        self.time_slopes_s = jax.tree.map(lambda each: (each[kinds:-1] - each[:kinds]) / (2 * windows[:, None]), times)

    def changes(self, change: Experiment) -> tuple[Times, Summary]:
        """The tangents of the requests' times and of the statistics, given that of the cluster and the arrivals."""
        cluster, arrival_change_s = self.experiment.cluster, change.workload.arrival_s
        felt = jax.jvp(lambda each: _felt_s(each, self.run), (cluster,), (change.cluster,))
        (steps_s, contexts_s, transfers_s), (step_changes_s, context_changes_s, transfer_change_s) = felt
        context = jnp.sum(context_changes_s) * ratio(1.0, jnp.sum(contexts_s))
        steps = (step_changes_s - context * contexts_s) * ratio(1.0, steps_s)
        rate = rate_change(self.experiment, arrival_change_s)
        amounts = jnp.concatenate([rate[None], steps, context[None], transfer_change_s * ratio(1.0, transfers_s)])
        return (
            jax.tree.map(lambda slopes_s: arrival_change_s + amounts @ slopes_s, self.time_slopes_s),
            jax.tree.map(lambda slopes: amounts @ slopes, self.summary_slopes),
        )


def _stretched(experiment: Experiment, factors: Array) -> Experiment:
    cluster, transfer = experiment.cluster, experiment.cluster.transfer
    pools = tuple(replace(pool, cost=_Stretched(pool.cost, factors)) for pool in cluster.pools)  # type: ignore[arg-type]
    if transfer is not None:
        transfer = jax.tree.map(lambda time_s: time_s * factors[_TRANSFER], transfer)
    return at_rate(experiment, factors[_RATE])._replace(cluster=Cluster(pools, transfer))


def _with_contexts(batch: Batch, factor: Array | float) -> Batch:
    window_sum = None if batch.window_sum is None else factor * batch.window_sum
    return batch._replace(
        context_sum=factor * batch.context_sum, context_max=factor * batch.context_max, window_sum=window_sum
    )


def _felt_s(cluster: Cluster, run: Run) -> tuple[Float[Array, " 2"], Float[Array, " 2"], Float[Array, " pulls"]]:
    """The requests' time in steps without and with prefill, the contexts' part of that, and the transfers' time."""
    steps_s, shorter_s = (
        jnp.asarray(sum(_steps_s(*each, factor) for each in zip(cluster.pools, run.steps, strict=True)))
        for factor in (1.0, 1 - WINDOW)
    )
    contexts_s = (steps_s - shorter_s) / WINDOW
    if cluster.transfer is None or run.transfers is None:
        return steps_s, contexts_s, jnp.zeros(0)
    return steps_s, contexts_s, _transfers_s(cluster.transfer, run.transfers)[None]


def _steps_s(pool: Pool, steps: Steps, context_factor: float) -> Float[Array, " 2"]:
    def typical_s(row: Array) -> Array:
        batch = _with_contexts(batch_of(row, pool.is_lockstep), context_factor)
        # The census has only the chunks' time, which is taken to change as a typical chunk's does.
        chunk_s = pool.cost.chunk_s(
            batch.prefill_tokens // jnp.maximum(batch.chunks, 1), steps.cached_tokens.astype(int)
        )
        step_s = pool.cost.step_s(batch._replace(chunk_s=chunk_s * lax.stop_gradient(ratio(batch.chunk_s, chunk_s))))
        return jnp.where(jnp.array([batch.chunks == 0, batch.chunks > 0]), step_s, 0.0)

    return steps.weight @ jax.vmap(typical_s)(ratio(steps.batch, steps.weight[:, None]))


def _transfers_s(transfer: KvTransfer, counts: Float[Array, "sources destinations 2"]) -> Float[Array, ""]:
    slower_s_per_token = jnp.maximum(transfer.source_s_per_token, transfer.destination_s_per_token)
    return jnp.sum(counts[..., 0] * transfer.latency_s + counts[..., 1] * slower_s_per_token)
