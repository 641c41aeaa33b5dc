"""What a simulation returns."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.module import Module
from jaxsim.serving.scheduler import Failure
from jaxsim.serving.statistics import Summary, Times
from jaxsim.workload import Workload

if TYPE_CHECKING:
    import pandas as pd


class Largest(NamedTuple):
    """The largest sizes that the run reached, to compare with what a profile measured."""

    context: Int[Array, ""]
    step_tokens: Int[Array, ""]
    sequences: Int[Array, ""]


class Use(NamedTuple):
    """How one pool was used. Arrays by rank are padded, and ranks are numbered replica by replica."""

    ranks: Int[Array, ""]
    usable_blocks: Int[Array, ""]
    busy_ns: Int[Array, " ranks"]  # In steps, dummies included; in a pipeline, the mean over its stages.
    peak_blocks: Int[Array, " ranks"]
    free_blocks: Int[Array, " ranks"]  # At the end.


class Result(Module):
    """Arrays by request are in the workload's order. A failed request has a `failure`, and NaN for its later times."""

    summary: Summary  # Under the keys of `vllm bench serve`.
    arrival_s: Float[Array, " n"]  # When the client sent it.
    scheduled_s: Float[Array, " n"]  # The start of its first step.
    first_token_s: Float[Array, " n"]
    finish_s: Float[Array, " n"]
    prompt_tokens: Int[Array, " n"]
    output_tokens: Int[Array, " n"]
    failure: Int[Array, " n"]  # A `Failure`.
    cached_tokens: Int[Array, " n"]  # Found in the prefix cache at its first admission.
    preemptions: Int[Array, " n"]
    load: Int[Array, "n 2 3"]  # At its first and last token: its rank's running, waiting, and blocks in use.
    ranks: tuple[Int[Array, " n"] | None, ...]  # Where it went in each pool; None in a pool of one rank.
    handover_ns: Int[Array, " n"] | None  # From the end of its prefill to the decode pool's first token.
    use: tuple[Use, ...]
    largest: Largest
    log_rows: Int[Array, ""]  # What differentiating this run needs.
    workload: Workload | None = None  # What `simulate` was given.

    @property
    def ttft_s(self) -> Float[Array, " n"]:
        return self._latencies_s["ttft"]

    @property
    def tpot_s(self) -> Float[Array, " n"]:
        """0 for a request of one output token."""
        return self._latencies_s["tpot"]

    @property
    def e2el_s(self) -> Float[Array, " n"]:
        return self._latencies_s["e2el"]

    @property
    def _latencies_s(self) -> dict[str, Array]:
        return Times(self.arrival_s, self.scheduled_s, self.first_token_s, self.finish_s).latencies_s(
            self.output_tokens
        )

    def failures(self) -> dict[str, int]:
        """How many requests failed, by reason."""
        counts = np.bincount(np.ravel(self.failure), minlength=len(Failure))
        return {cause.reason: int(counts[cause]) for cause in Failure if cause and counts[cause]}

    def requests(self) -> "pd.DataFrame":
        """One row for each request. In a cluster, `replica` counts data-parallel ranks, and is -1 if it failed."""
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
        """A replica's queue and KV cache whenever one of its requests got its first or last token."""
        served = np.asarray(self.failure) == Failure.NONE
        time_s = np.stack([self.first_token_s, self.finish_s], axis=-1)[served].ravel()
        replica = self._ranks()[-1][served].repeat(2)
        order = np.lexsort((replica, time_s))
        order = order[(np.diff(time_s[order], prepend=-np.inf) != 0) | (np.diff(replica[order], prepend=-1) != 0)]
        running, waiting, blocks = np.asarray(self.load)[served].reshape(-1, 3)[order].T
        return _table(
            time_s=time_s[order],
            **({"replica": replica[order]} if self.is_cluster else {}),
            running=running,
            waiting=waiting,
            kv_cache_usage=blocks / int(self.usable_blocks),
        )

    def replicas(self) -> "pd.DataFrame":
        """One row for each replica of each pool; data-parallel ranks count apart. A mean of no requests is 0."""
        return self._by_group(whole_pools=False)

    def pools(self) -> "pd.DataFrame":
        """One row for each pool."""
        return self._by_group(whole_pools=True)

    @property
    def usable_blocks(self) -> Int[Array, ""]:
        """Of each rank that decodes."""
        return self.use[-1].usable_blocks

    @property
    def is_cluster(self) -> bool:
        return len(self.ranks) > 1 or self.ranks[0] is not None

    def _ranks(self) -> list[np.ndarray]:
        served = np.asarray(self.failure) == Failure.NONE
        return [np.where(served, 0 if ranks is None else ranks, -1) for ranks in self.ranks]

    def _by_group(self, whole_pools: bool) -> "pd.DataFrame":
        names = ("prefill", "decode") if len(self.use) > 1 else ("all",)
        pools = [self._pool_rows(*each, whole_pools) for each in zip(names, self.use, self._ranks(), strict=True)]
        return _table(**{column: np.concatenate([pool[column] for pool in pools]) for column in pools[0]})

    def _pool_rows(self, name: str, use: Use, ranks: np.ndarray, whole_pool: bool) -> dict[str, np.ndarray]:
        served, size = ranks >= 0, int(use.ranks)
        group, groups = (0 * ranks[served], 1) if whole_pool else (ranks[served], size)
        output_tokens = np.asarray(self.output_tokens)

        def total(column: ArrayLike) -> np.ndarray:
            return np.bincount(group, np.asarray(column)[served], groups)

        def mean_ms(times_s: Array, counted: np.ndarray) -> np.ndarray:
            return 1e3 * total(np.where(counted, times_s, 0)) / np.maximum(total(counted), 1)

        busy_s, peak_blocks = (
            np.asarray(each)[:size].reshape(groups, -1) for each in (use.busy_ns / 1e9, use.peak_blocks)
        )
        duration_s = float(self.summary["duration"]) or np.inf
        return {
            "pool": np.full(groups, name),
            **({"replicas": np.array([size])} if whole_pool else {"replica": np.arange(size)}),
            "requests": total(served).astype(int),
            "input_tokens": total(self.prompt_tokens).astype(int),
            "output_tokens": total(output_tokens * (name != "prefill")).astype(int),
            "mean_ttft_ms": mean_ms(self.ttft_s, served),
            "mean_tpot_ms": mean_ms(self.tpot_s, output_tokens > 1),
            # Dummy steps can trail the last request.
            "busy": np.minimum(busy_s.mean(axis=1) / duration_s, 1),
            "peak_kv_cache_usage": peak_blocks.max(axis=1) / int(use.usable_blocks),
        }


def _table(**columns: Array | np.ndarray) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and most runs never need it.

    return pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
