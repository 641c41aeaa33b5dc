"""One measured serving run: its settings and load, kept apart from what was measured."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsim.serving import Result
from jaxsim.workload import Workload

LATENCIES = ("ttft", "tpot", "e2el")
RANKS = ("mean", "median", "p90", "p95", "p99")
STATISTICS = tuple(f"{rank}_{latency}_ms" for latency in LATENCIES for rank in RANKS)
LATENCY_KEY = re.compile(r"(?P<rank>mean|median|std|p(?:100|\d\d?(?:\.\d+)?))_(?P<latency>ttft|tpot|itl|e2el)_ms")

Seconds = Float[np.ndarray, " n"]


@dataclasses.dataclass(frozen=True)
class Requests:
    """Times on one clock, in the workload's order. NaN is not known."""

    sent_s: Seconds
    first_token_s: Seconds
    finish_s: Seconds
    queue_wait_s: Seconds
    output_tokens: Int[np.ndarray, " n"]
    watched_until_s: float  # A request that was sent and lacks a later time had not got there by then.

    @classmethod
    def of(cls, result: Result) -> "Requests":
        times_s = (result.arrival_s, result.scheduled_s, result.first_token_s, result.finish_s)
        sent_s, scheduled_s, first_token_s, finish_s = map(np.asarray, times_s)
        return cls(sent_s, first_token_s, finish_s, scheduled_s - sent_s, np.asarray(result.output_tokens), np.inf)

    @property
    def half_time_s(self) -> float:
        return (np.nanmin(self.sent_s) + self.watched_until_s) / 2

    @property
    def gaps(self) -> Float[np.ndarray, " n"]:
        """Between output tokens. A request of one token has no TPOT."""
        return np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)

    def latencies_s(self) -> dict[str, Seconds]:
        return {
            "ttft": self.first_token_s - self.sent_s,
            "tpot": (self.finish_s - self.first_token_s) / self.gaps,
            "e2el": self.finish_s - self.sent_s,
        }

    def until(self, time_s: float) -> "Requests":
        """What was known at `time_s`."""
        sent_s, first_token_s, finish_s = (
            np.where(each_s <= time_s, each_s, np.nan) for each_s in (self.sent_s, self.first_token_s, self.finish_s)
        )
        wait_s = np.where(np.isnan(first_token_s), np.nan, self.queue_wait_s)
        return Requests(sent_s, first_token_s, finish_s, wait_s, self.output_tokens, min(time_s, self.watched_until_s))

    def only(self, chosen: Bool[np.ndarray, " n"]) -> "Requests":
        names = ("sent_s", "first_token_s", "finish_s", "queue_wait_s")
        return dataclasses.replace(self, **{name: np.where(chosen, getattr(self, name), np.nan) for name in names})  # type: ignore[arg-type]

    def samples_s(self, paired_with: "Requests | None" = None) -> dict[str, Float[np.ndarray, " known"]]:
        """The latencies that are known, or else those of the requests for which the other's are."""
        own_s = self.latencies_s()
        known_s = own_s if paired_with is None else paired_with.latencies_s()
        return {name: own_s[name][~np.isnan(known_s[name])] for name in LATENCIES}


def statistics_ms(samples_s: Mapping[str, np.ndarray], names: Iterable[str] = STATISTICS) -> dict[str, float]:
    """Those of `names`, such as p99_ttft_ms, that there are samples for."""
    values_ms = {}
    for name in names:
        if (key := LATENCY_KEY.fullmatch(name)) and len(each_s := samples_s.get(key["latency"], np.empty(0))):
            reduce: Any = {"mean": np.mean, "median": np.median, "std": np.std}.get(key["rank"])
            values_ms[name] = 1e3 * float(reduce(each_s) if reduce else np.percentile(each_s, float(key["rank"][1:])))
    return values_ms


class Measurement(NamedTuple):
    statistics: dict[str, float]  # Under the keys of `vllm bench serve`.
    requests: Requests | None = None
    # Whether the workload is the very one that was sent, so that each request can be compared with its simulation.
    is_paired: bool = False

    @classmethod
    def of(cls, requests: Requests) -> "Measurement":
        return cls(statistics_ms(requests.samples_s()), requests, is_paired=True)


class Run(NamedTuple):
    id: str
    settings: dict[str, Any]  # Arguments of `deploy` that the run recorded, with `model` and `gpu` if it did.
    workload: Workload
    load: tuple[Any, ...]  # Runs of equal settings and load, and like mean lengths, are trials of one cell.
    measured: Measurement
    cell: str | None = None  # A name that the run recorded, which overrides that rule.
    notes: tuple[str, ...] = ()
    refusal: str = ""  # What it used that is not modelled.
    gpus: int | None = None  # How many it recorded in all.
