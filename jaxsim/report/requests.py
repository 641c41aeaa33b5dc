"""The completed requests of a run, in NumPy, for plots and Perfetto traces."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxsim.errors import InputError
from jaxsim.serving import Failure, Result

WAITING = ("queue", "handover")  # In the other phases a request runs.
_TIMES = ("arrival_s", "scheduled_s", "first_token_s", "finish_s")
_BLOCKS_IN_USE = 2  # Its index on the last axis of `Result.load`.


class Span(NamedTuple):
    """When each request began and ended a phase."""

    start_s: Float[np.ndarray, " n"]
    end_s: Float[np.ndarray, " n"]


Phases = dict[str, Span]  # Each starts where the last one ends.


class Served(NamedTuple):
    """The requests that completed."""

    row: Int[np.ndarray, " n"]  # In the workload.
    arrival_s: Float[np.ndarray, " n"]
    scheduled_s: Float[np.ndarray, " n"]
    prefilled_s: Float[np.ndarray, " n"] | None  # If a pool of its own prefills.
    first_token_s: Float[np.ndarray, " n"]
    finish_s: Float[np.ndarray, " n"]
    output_tokens: Int[np.ndarray, " n"]
    blocks: Int[np.ndarray, "n 2"]  # In use on the replica that decodes it, at its first and its last token.

    def phases_by_pool(self) -> list[Phases]:
        """The phases that the requests spend in each pool, in order."""
        queue, decode = Span(self.arrival_s, self.scheduled_s), Span(self.first_token_s, self.finish_s)
        if self.prefilled_s is None:
            return [{"queue": queue, "prefill": Span(self.scheduled_s, self.first_token_s), "decode": decode}]
        return [
            {"queue": queue, "prefill": Span(self.scheduled_s, self.prefilled_s)},
            {"handover": Span(self.prefilled_s, self.first_token_s), "decode": decode},
        ]

    def phases(self) -> Phases:
        """All the phases, in order."""
        return {name: span for pool in self.phases_by_pool() for name, span in pool.items()}

    def take(self, rows: np.ndarray | slice) -> "Served":
        """The requests that `rows` index."""
        return jax.tree.map(lambda column: np.asarray(column)[rows], self)

    def require_any(self) -> "Served":
        """These requests, or an error if there are none."""
        if not len(self.row):
            raise InputError("No request completed, so there is nothing to plot. result.failures() says why.")
        return self

    def latencies_ms(self, name: str) -> Float[np.ndarray, " samples"]:
        """Each request's "ttft", "tpot" or "e2el". As in vLLM, a request of one token has no TPOT."""
        if name == "tpot":
            decodes = self.output_tokens > 1
            return 1e3 * (self.finish_s - self.first_token_s)[decodes] / (self.output_tokens[decodes] - 1)
        return 1e3 * ({"ttft": self.first_token_s, "e2el": self.finish_s}[name] - self.arrival_s)


def served_of(result: Result) -> Served:
    """The requests of one run that completed."""
    if result.failure.ndim != 1:
        raise InputError("This result is a batch of runs. Take one, with jax.tree.map(lambda x: x[0], result).")
    is_served = np.asarray(result.failure) == Failure.NONE
    handover_ns = result.handover_ns
    served = Served(
        row=np.arange(len(is_served), dtype=np.int32),
        prefilled_s=None if handover_ns is None else np.asarray(result.first_token_s) - np.asarray(handover_ns) / 1e9,
        blocks=np.asarray(result.load)[..., _BLOCKS_IN_USE],
        **{name: getattr(result, name) for name in (*_TIMES, "output_tokens")},
    )
    return served.take(slice(None) if is_served.all() else is_served)  # A slice copies nothing.
