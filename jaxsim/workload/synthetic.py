"""Random traffic, drawn as `vllm bench serve` draws its `random` data set."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_ARRIVAL_S, MAX_REQUESTS, MAX_TOKENS, whole_number
from jaxsim.workload.prefix_tree import tree_from_groups
from jaxsim.workload.requests import Workload, make_workload


def generate(
    num_prompts: int,
    input_len: int,
    output_len: int,
    request_rate: float = math.inf,
    burstiness: float = 1.0,
    range_ratio: float = 0.0,
    prefix_len: int = 0,
    num_prefixes: int = 1,
    max_concurrency: int | None = None,
    seed: int = 0,
) -> Workload:
    """Generate random requests, as the `random` data set of `vllm bench serve` does.

    Args:
        num_prompts: The number of requests.
        input_len: The mean tokens of a prompt, without its shared prefix.
        output_len: The mean tokens of an output.
        request_rate: Requests per second. The default, infinity, sends all at once.
        burstiness: The shape of the gamma distribution of the gaps. The default, 1, is Poisson; less is burstier,
            and infinity is evenly spaced.
        range_ratio: Lengths are uniform within `1 ± range_ratio` times their mean. The default, 0, fixes them.
        prefix_len: Shared tokens at the start of each prompt, added to its `input_len`. The default is 0.
        num_prefixes: The number of different prefixes, which are equally common. The default is 1.
        max_concurrency: The most requests under way at once, as in `Workload.closed_loop`. By default, no limit.
        seed: The same seed gives the same requests. The default is 0.

    Returns:
        The workload. Its last request arrives at exactly `num_prompts / request_rate` seconds.
    """
    count = whole_number("num_prompts", num_prompts, 1, MAX_REQUESTS)
    prefix_len = whole_number("prefix_len", prefix_len, 0, MAX_TOKENS)
    num_prefixes = whole_number("num_prefixes", num_prefixes, 1, MAX_REQUESTS)
    streams = _streams(seed)
    workload = make_workload(
        draw_arrivals_s(count, request_rate, burstiness, seed),
        prefix_len + _lengths(streams.inputs, count, whole_number("input_len", input_len, 1, MAX_TOKENS), range_ratio),
        _lengths(streams.outputs, count, whole_number("output_len", output_len, 1, MAX_TOKENS), range_ratio),
        max_concurrency=max_concurrency,
    )
    group = streams.prefixes.permutation(count) % num_prefixes
    return replace(workload, prefixes=tree_from_groups(group, prefix_len, np.asarray(workload.prompt_tokens)))


class _Streams(NamedTuple):
    """Independent generators, so that changing one setting leaves the other draws as they were."""

    gaps: np.random.Generator
    inputs: np.random.Generator
    outputs: np.random.Generator
    prefixes: np.random.Generator


def _streams(seed: int) -> _Streams:
    root = np.random.default_rng(whole_number("seed", seed, 0, 2**64 - 1))
    return _Streams(*root.spawn(len(_Streams._fields)))


def draw_arrivals_s(count: int, rate: float, burstiness: float = 1.0, seed: int = 0) -> Float[np.ndarray, " count"]:
    """Arrival times at `rate` per second, with gamma gaps of shape `burstiness`, the last at `count / rate`."""
    if not rate >= count / MAX_ARRIVAL_S:
        raise InputError(
            f"request_rate is {rate}; give at least {count / MAX_ARRIVAL_S:g} per second, or inf to send all at once."
        )
    if not burstiness > 0:
        raise InputError(f"burstiness is {burstiness}; give a positive number: 1 is Poisson, and less is burstier.")
    gaps = np.ones(count) if burstiness == math.inf else _streams(seed).gaps.gamma(burstiness, 1 / burstiness, count)
    elapsed = np.cumsum(np.maximum(gaps, np.finfo(float).tiny))  # Very bursty gaps can all round to 0.
    return elapsed / elapsed[-1] * (count / rate)


def _lengths(rng: np.random.Generator, count: int, tokens: int, range_ratio: float) -> Int[np.ndarray, " count"]:
    if not 0 <= range_ratio < 1:
        raise InputError(f"range_ratio is {range_ratio}; give at least 0 (fixed lengths) and less than 1.")
    least, most = max(1, math.floor(tokens * (1 - range_ratio))), math.ceil(tokens * (1 + range_ratio))
    return rng.integers(least, most, count, endpoint=True)
