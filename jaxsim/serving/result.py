"""What a simulation returns."""

from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim.serving.scheduler import Failure
from jaxsim.serving.statistics import Summary, Times

if TYPE_CHECKING:
    import pandas as pd


class Largest(NamedTuple):
    """The largest sizes that the run reached, to compare with what a profile measured."""

    context: Int[Array, ""]
    step_tokens: Int[Array, ""]
    sequences: Int[Array, ""]


class Result(eqx.Module):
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
    load: Int[Array, "n 2 3"]  # At its first and last token: running, waiting, and blocks in use.
    usable_blocks: Int[Array, ""]
    largest: Largest
    log_rows: Int[Array, ""]  # What differentiating this run needs.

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
        """One row for each request."""
        names = "arrival_s scheduled_s first_token_s finish_s prompt_tokens output_tokens cached_tokens preemptions"
        reasons = np.array([cause.reason for cause in Failure], dtype=object)
        return _table(
            **{name: getattr(self, name) for name in names.split()}, failure=reasons[np.asarray(self.failure)]
        )

    def timeline(self) -> "pd.DataFrame":
        """The queue and the KV cache whenever a request got its first or last token."""
        served = np.asarray(self.failure) == Failure.NONE
        times_s = np.stack([self.first_token_s, self.finish_s], axis=-1)[served].ravel()
        time_s, first_sample = np.unique(times_s, return_index=True)
        running, waiting, blocks = np.asarray(self.load)[served].reshape(-1, 3)[first_sample].T
        return _table(time_s=time_s, running=running, waiting=waiting, kv_cache_usage=blocks / int(self.usable_blocks))


def _table(**columns: Array | np.ndarray) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and most runs never need it.

    return pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
