"""A run's requests on the host, as plots and traces read them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim.errors import InputError
from jaxsim.serving import Failure, Result


class Served(NamedTuple):
    """The requests that completed."""

    row: Int[np.ndarray, " n"]  # In the workload.
    replica: Int[np.ndarray, " n"]
    arrival_s: Float[np.ndarray, " n"]
    scheduled_s: Float[np.ndarray, " n"]
    first_token_s: Float[np.ndarray, " n"]
    finish_s: Float[np.ndarray, " n"]
    output_tokens: Int[np.ndarray, " n"]
    blocks: Int[np.ndarray, "n 2"]  # In use, at its first and its last token.

    def phases_s(self) -> dict[str, tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]]:
        """Starts and ends, each where the one before it ended."""
        return {
            "queue": (self.arrival_s, self.scheduled_s),
            "prefill": (self.scheduled_s, self.first_token_s),
            "decode": (self.first_token_s, self.finish_s),
        }

    def latencies_ms(self, name: str) -> Float[np.ndarray, " samples"]:
        """Of ttft, tpot or e2el. As in vLLM, a request of one token has no TPOT."""
        if name == "tpot":
            decodes = self.output_tokens > 1
            return 1e3 * (self.finish_s - self.first_token_s)[decodes] / (self.output_tokens[decodes] - 1)
        return 1e3 * ({"ttft": self.first_token_s, "e2el": self.finish_s}[name] - self.arrival_s)


def served_of(result: Result) -> Served:
    if result.failure.ndim != 1:
        raise InputError("This result is a batch of runs. Take one, with jax.tree.map(lambda x: x[0], result).")
    is_served = np.asarray(result.failure) == Failure.NONE
    rows = slice(None) if is_served.all() else is_served  # A slice copies nothing.
    columns = (
        np.arange(len(is_served), dtype=np.int32),
        np.zeros(len(is_served), np.int32),
        result.arrival_s,
        result.scheduled_s,
        result.first_token_s,
        result.finish_s,
        result.output_tokens,
        np.asarray(result.load)[..., 2],
    )
    return Served(*(np.asarray(column)[rows] for column in columns))
