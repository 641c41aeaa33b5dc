"""What a simulation returns."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.module import Module
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.statistics import Summary, Times
from jaxsim.workload import Column, Workload

if TYPE_CHECKING:
    import pandas as pd


class PeakSizes(NamedTuple):
    """The largest sizes that the run reached, to compare with what a profile measured."""

    context: Int[Array, ""]
    step_tokens: Int[Array, ""]
    sequences: Int[Array, ""]


class PoolUsage(NamedTuple):
    """How one pool was used. Arrays by rank are padded, and ranks are numbered replica by replica."""

    ranks: Int[Array, ""]
    usable_blocks: Int[Array, ""]
    busy_ns: Int[Array, " ranks"]  # In steps, dummies included; in a pipeline, the mean over its stages.
    peak_blocks: Int[Array, " ranks"]
    free_blocks: Int[Array, " ranks"]  # At the end.


class Result(Module):
    """The statistics of a simulation, and what happened to each request.

    Arrays by request are in the workload's order. Times are in seconds on the workload's clock, and those of a request
    that failed are NaN, except for its arrival.

    Attributes:
        summary: The statistics, under the keys of `vllm bench serve`.
        arrival_s: When the client sent each request. A closed loop may have held it back.
        scheduled_s: When its first step started.
        first_token_s: When it got its first token.
        finish_s: When it got its last token.
        prompt_tokens: The length of its prompt.
        output_tokens: The length of its output.
        failure: Its `Failure`, which is 0 if it was served.
        cached_tokens: The prompt tokens that it found in the prefix cache when it was first admitted.
        preemptions: How often it was preempted.
        load: At its first and at its last token, its rank's running requests, waiting requests and KV blocks in use.
        ranks: For each pool, the rank that it was routed to, or None for a pool of one rank.
        handover_ns: With two pools, the nanoseconds from the end of its prefill to its first token. Otherwise None.
        use: How each pool was used.
        largest: The largest context, step and batch of the run.
        log_rows: The least `log_rows` with which `simulate` can differentiate this run. It is 0 if no log is needed.
        workload: The workload that `simulate` was given.
    """

    summary: Summary
    arrival_s: Float[Array, " n"]
    scheduled_s: Float[Array, " n"]
    first_token_s: Float[Array, " n"]
    finish_s: Float[Array, " n"]
    prompt_tokens: Int[Column, " n"]
    output_tokens: Int[Column, " n"]
    failure: Int[Array, " n"]
    cached_tokens: Int[Array, " n"]
    preemptions: Int[Array, " n"]
    load: Int[Array, "n 2 3"]
    ranks: tuple[Int[Array, " n"] | None, ...]
    handover_ns: Int[Array, " n"] | None
    use: tuple[PoolUsage, ...]
    largest: PeakSizes
    log_rows: Int[Array, ""]
    workload: Workload | None = None

    @property
    def ttft_s(self) -> Float[Column, "*batch n"]:
        """Each request's time to first token, in seconds."""
        return self._latencies_s["ttft"]

    @property
    def tpot_s(self) -> Float[Column, "*batch n"]:
        """Each request's time per output token after the first, in seconds. It is 0 for a single token."""
        return self._latencies_s["tpot"]

    @property
    def e2el_s(self) -> Float[Column, "*batch n"]:
        """Each request's end-to-end latency, in seconds."""
        return self._latencies_s["e2el"]

    @property
    def _latencies_s(self) -> dict[str, Any]:
        times = Times(self.arrival_s, self.scheduled_s, self.first_token_s, self.finish_s)
        return times.latencies_s(self.output_tokens)

    def failures(self) -> dict[str, int]:
        """How many requests failed, by reason."""
        counts = np.bincount(np.ravel(self.failure), minlength=len(Failure))
        return {cause.reason: int(counts[cause]) for cause in Failure if cause and counts[cause]}

    def requests(self) -> "pd.DataFrame":
        """A table of the requests. In a cluster, `replica` counts data-parallel ranks, and is -1 for a failure."""
        names = "arrival_s scheduled_s first_token_s finish_s prompt_tokens output_tokens cached_tokens preemptions"
        columns = {name: getattr(self, name) for name in names.split()}
        if self.handover_ns is not None:
            columns["prefilled_s"] = np.asarray(self.first_token_s) - np.asarray(self.handover_ns) / 1e9
        if self.is_cluster:
            for name, ranks in zip(("prefill_replica", "replica")[-len(self.use) :], self._ranks(), strict=True):
                columns[name] = ranks
        reasons = np.array([cause.reason for cause in Failure], dtype=object)
        return _table(**columns, failure=reasons[np.asarray(self.failure)])

    def timeline(self) -> "pd.DataFrame":
        """A table of each replica's queue and KV cache, whenever one of its requests got its first or last token."""
        served = np.asarray(self.failure) == Failure.NONE
        time_s = np.stack([self.first_token_s, self.finish_s], axis=-1)[served].ravel()
        replica = self._ranks()[-1][served].repeat(2)
        order = np.lexsort((replica, time_s))
        order = order[(np.diff(time_s[order], prepend=-np.inf) != 0) | (np.diff(replica[order], prepend=-1) != 0)]
        running, waiting, blocks = np.asarray(self.load)[served].reshape(-1, 3)[order].T
        columns = {"time_s": time_s[order]}
        if self.is_cluster:
            columns["replica"] = replica[order]
        return _table(**columns, running=running, waiting=waiting, kv_cache_usage=blocks / int(self.usable_blocks))

    def replicas(self) -> "pd.DataFrame":
        """A table of each pool's replicas, where data-parallel ranks count apart. A mean of no requests is 0."""
        return self._by_group(whole_pools=False)

    def pools(self) -> "pd.DataFrame":
        """A table of the pools, with the columns of `replicas`."""
        return self._by_group(whole_pools=True)

    @property
    def usable_blocks(self) -> Int[Column, "*batch"]:
        """The KV blocks of each rank that decodes."""
        return self.use[-1].usable_blocks

    @property
    def is_cluster(self) -> bool:
        """Whether there was more than one rank."""
        return len(self.ranks) > 1 or self.ranks[0] is not None

    def _ranks(self) -> list[np.ndarray]:
        served = np.asarray(self.failure) == Failure.NONE
        return [np.where(served, 0 if ranks is None else ranks, -1) for ranks in self.ranks]

    def _by_group(self, whole_pools: bool) -> "pd.DataFrame":
        names = ("prefill", "decode") if len(self.use) > 1 else ("all",)
        pools = [self._pool_rows(*each, whole_pools) for each in zip(names, self.use, self._ranks(), strict=True)]
        return _table(**{column: np.concatenate([pool[column] for pool in pools]) for column in pools[0]})

    def _pool_rows(self, name: str, use: PoolUsage, ranks: np.ndarray, whole_pool: bool) -> dict[str, np.ndarray]:
        served, size = ranks >= 0, int(use.ranks)
        if whole_pool:
            group, groups, label = np.zeros_like(ranks[served]), 1, {"replicas": np.array([size])}
        else:
            group, groups, label = ranks[served], size, {"replica": np.arange(size)}
        output_tokens = np.asarray(self.output_tokens)

        def total(column: ArrayLike) -> np.ndarray:
            return np.bincount(group, np.asarray(column)[served], groups)

        def mean_ms(times_s: ArrayLike, counted: np.ndarray) -> np.ndarray:
            return 1e3 * total(np.where(counted, times_s, 0)) / np.maximum(total(counted), 1)

        busy_s, peak_blocks = (
            np.asarray(each)[:size].reshape(groups, -1) for each in (use.busy_ns / 1e9, use.peak_blocks)
        )
        duration_s = float(self.summary["duration"]) or np.inf
        return {
            "pool": np.full(groups, name),
            **label,
            "requests": total(served).astype(int),
            "input_tokens": total(self.prompt_tokens).astype(int),
            "output_tokens": np.zeros(groups, int) if name == "prefill" else total(output_tokens).astype(int),
            "mean_ttft_ms": mean_ms(self.ttft_s, served),
            "mean_tpot_ms": mean_ms(self.tpot_s, output_tokens > 1),
            # Dummy steps can trail the last request.
            "busy": np.minimum(busy_s.mean(axis=1) / duration_s, 1),
            "peak_kv_cache_usage": peak_blocks.max(axis=1) / int(use.usable_blocks),
        }


def _table(**columns: Array | np.ndarray) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and most runs never need it.

    return pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
