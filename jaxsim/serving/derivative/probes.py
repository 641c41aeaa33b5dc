"""A cluster's derivative, from its measured response to a few kinds of change.

Routing has no replay: a step that ends a little later sends requests elsewhere. But whichever input changes, a cluster
only feels it as longer decode steps, longer steps with prefill, longer KV transfers or a higher arrival rate. Exact
runs measure the response to each of those, and autodiff gives how much of each an input brings.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim.serving.cluster import Cluster, KvTransfer, Pool
from jaxsim.serving.derivative.wide import WINDOW, at_rate, rate_change, wide_slope
from jaxsim.serving.engine import Run
from jaxsim.serving.engine.batch_rows import batch_of
from jaxsim.serving.engine.census import Steps
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Summary, Times, ratio
from jaxsim.step import Batch, StepCost

_RATE, _DECODE, _PREFILL, _TRANSFER = range(4)


class _Stretched(eqx.Module):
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
        return self._factor(batch) * self.cost.step_s(batch)

    def stages_s(self, batch: Batch, stages: int) -> Array:
        return self._factor(batch) * self.cost.stages_s(batch, stages)

    def _factor(self, batch: Batch) -> Array:
        return jnp.where(batch.chunks > 0, self.factors[_PREFILL], self.factors[_DECODE])


class Probes:
    """The run itself, and its response to each kind of change. One compiled loop serves for all."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        kinds = _TRANSFER + (experiment.cluster.transfer is not None)
        factors = 1 + WINDOW * np.concatenate([-np.eye(kinds), np.eye(kinds), np.zeros((1, kinds))])

        def probe(_: Run, factors: Array) -> tuple[Run, tuple[Summary, Times]]:
            stretched = _stretched(experiment, factors)
            run = stretched.run()
            since_arrival_s = jax.tree.map(lambda time_s: time_s - stretched.workload.arrival_s, times_of(run))
            return run, (stretched.measure(run), since_arrival_s)

        shapes = jax.eval_shape(lambda: _stretched(experiment, jnp.ones(kinds)).run())
        nothing = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        self.run, (summaries, times) = lax.scan(probe, nothing, factors)
        self.summary = jax.tree.map(lambda values: values[-1], summaries)
        self.summary_slopes = jax.tree.map(lambda each: wide_slope(each[-1], each[:-1].reshape(2, kinds)), summaries)
        self.time_slopes_s = jax.tree.map(lambda each: (each[kinds:-1] - each[:kinds]) / (2 * WINDOW), times)

    def changes(self, change: Experiment) -> tuple[Times, Summary]:
        """The tangents of the requests' times and of the statistics, given that of the cluster and the arrivals."""
        cluster, arrival_change_s = self.experiment.cluster, change.workload.arrival_s
        times_s, time_changes_s = jax.jvp(lambda each: _felt_s(each, self.run), (cluster,), (change.cluster,))
        amounts = jnp.append(rate_change(self.experiment, arrival_change_s), time_changes_s * ratio(1.0, times_s))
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


def _felt_s(cluster: Cluster, run: Run) -> Float[Array, " kinds"]:
    """The time that the run's requests spent in decode steps, in steps with prefill, and in transfers."""
    steps_s = jnp.asarray(sum(map(_steps_s, cluster.pools, run.steps)))
    if cluster.transfer is None or run.transfers is None:
        return steps_s
    return jnp.append(steps_s, _transfers_s(cluster.transfer, run.transfers))


def _steps_s(pool: Pool, steps: Steps) -> Float[Array, " 2"]:
    def typical_s(row: Array) -> Array:
        batch = batch_of(row, pool.is_lockstep)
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
