"""The settings of a load: a trace, or requests generated as `vllm bench serve` generates them."""

# ruff: noqa: RUF009
from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import jaxsim
from jaxsim.settings.base import setting, settings_of


@dataclass(frozen=True)
class LoadConfig:
    """The requests, and when they are sent. `read_trace` and `generate` check these against each other."""

    trace: Path | str | jaxsim.workload.Workload | None = setting(
        None, "A file of requests: CSV, JSON lines, Parquet, or a `vllm bench serve` result."
    )
    rate_scale: float = setting(1.0, "Send the requests this many times as fast.")
    trace_block_size: int | None = setting(None, "Tokens for each hash id, if the trace leaves it open.", unit="tokens")
    trace_columns: str | None = setting(None, "The trace's own names, as in time=A,input=B,output=C,ids=D.")
    trace_time_unit: str | None = setting(None, "s, ms, us or ns, if the trace leaves it open.")
    num_prompts: int | None = setting(
        None, "How many requests to generate, or to take from the trace's start.", unit="requests"
    )
    input_len: int | None = setting(None, "Tokens in a prompt.", unit="tokens", aliases=("--random-input-len",))
    output_len: int | None = setting(None, "Tokens in an output.", unit="tokens", aliases=("--random-output-len",))
    request_rate: float | None = setting(None, "Requests per second. By default, all at once.", unit="requests/s")
    burstiness: float = setting(1.0, "The gamma shape of the gaps between requests: 1 is Poisson, less is burstier.")
    range_ratio: float = setting(0.0, "Lengths vary by up to this fraction.", aliases=("--random-range-ratio",))
    prefix_len: int = setting(0, "Shared tokens before each prompt.", unit="tokens", aliases=("--random-prefix-len",))
    num_prefixes: int = setting(1, "How many different prefixes there are.", unit="prefixes")
    seed: int = setting(0, "The random seed of a generated load.")
    max_concurrency: int | None = setting(
        None, "Make a closed loop, with at most this many requests outstanding.", unit="requests"
    )


LOAD_SETTINGS = settings_of(LoadConfig)
