"""One exact run of the engine, and its statistics."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxsim.kernel import launch
from jaxsim.serving.engine import Run, run_engine
from jaxsim.serving.scheduler import Failure, Scheduler
from jaxsim.serving.statistics import Slo, Spread, Summary, Times, gap_spread, ratio, summarise
from jaxsim.step import StepCost
from jaxsim.workload import Column, Workload


class Experiment(NamedTuple):
    cost: StepCost
    scheduler: Scheduler
    workload: Workload  # Padded, and in order of arrival.
    requests: Int[Array, ""]  # Before the padding.
    slo: Slo | None

    @property
    def failure(self) -> Int[Array, " n"]:
        # A traced rate cannot be checked beforehand, and an optimiser may well try one that is not positive.
        arrival_s = jnp.asarray(self.workload.arrival_s)
        in_order = jnp.isfinite(arrival_s) & (arrival_s >= jnp.concatenate([arrival_s[:1], arrival_s[:-1]]))
        is_valid = jnp.all(in_order | (jnp.arange(len(arrival_s)) >= self.requests))
        failure = self.scheduler.failures(self.workload.prompt_tokens, self.workload.output_tokens)
        return jnp.where(is_valid, failure, jnp.int8(Failure.INVALID_SETTINGS))

    @property
    def served(self) -> Bool[Array, " n"]:
        return self.failure == Failure.NONE

    def run(self, log_rows: int = 0) -> Run:
        return _run(log_rows, self.cost, self.scheduler, self.workload, self.requests, self.served)

    def summary(self, times: Times, itl: Spread, slo: Slo | None) -> Summary:
        """The statistics that change smoothly with costs and arrival times."""
        summary = summarise(times, itl, slo, self.served, self.workload.prompt_tokens, self.workload.output_tokens)
        if slo is not None:
            summary["slo_attainment"] = summary["request_goodput"] * summary["duration"] / self.requests
        return summary

    def cache_summary(self, run: Run) -> Summary:
        return {
            "prefix_cache_hit_rate": ratio(jnp.sum(run.cached_tokens), self._total(self.workload.prompt_tokens)),
            "peak_kv_cache_usage": ratio(run.peak_blocks, self.scheduler.num_gpu_blocks - 1),
        }

    def counts(self, run: Run) -> Summary:
        return {
            "completed": jnp.sum(self.served),
            "failed": self.requests - jnp.sum(self.served),
            "total_input_tokens": self._total(self.workload.prompt_tokens),
            "total_output_tokens": self._total(self.workload.output_tokens),
            "preemptions": jnp.sum(run.preemptions),
        }

    def measure(self, run: Run) -> Summary:
        return self.summary(times_of(run), gap_spread(run.gaps), self.slo) | self.cache_summary(run)

    def _total(self, tokens: Int[Column, " n"]) -> Int[Array, ""]:
        return jnp.sum(self.served * jnp.int64(tokens))


@partial(jax.jit, static_argnums=0)  # So that the engine is traced once, however many runs a derivative takes.
def _run(log_rows: int, *arguments: Any) -> Run:
    return launch(partial(run_engine, log_rows=log_rows), *arguments)


def times_of(run: Run) -> Times:
    return Times(run.sent_s, run.scheduled_s, run.first_token_s, run.finish_s)
