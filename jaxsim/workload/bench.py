"""The requests in a result of `vllm bench serve --save-result --save-detailed`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_REQUESTS, checked_tokens, whole_number
from jaxsim.workload.requests import Workload, make_workload
from jaxsim.workload.synthetic import draw_arrivals_s

BenchResult = dict[str, Any]


def has_arrivals(result: BenchResult) -> bool:
    """Whether a result's start times are its load.

    Under a limit on concurrency they are not: they show how fast the measured server answered.
    """
    return result.get("start_times") is not None and not result.get("max_concurrency")


def bench_workload(result: BenchResult, source: str | Path) -> Workload:
    """A result's requests in the order of its lists, the failed ones with no output. Errors name `source`.

    Unless the result `has_arrivals`, they are drawn at its `request_rate` and `burstiness`, as `generate` does.
    """
    if "input_lens" not in result or "output_lens" not in result:
        raise InputError(
            f"{source} lists no input_lens and output_lens. Run `vllm bench serve` with --save-detailed, "
            "or give --input-len, --output-len and --num-prompts."
        )
    try:
        prompts = checked_tokens("prompt length", _numbers(result, "input_lens"), "request {}".format)
        outputs = _numbers(result, "output_lens")
        if has_arrivals(result):
            arrival_s = _numbers(result, "start_times")
            # A request that failed before it was sent keeps the start time 0.
            sent = (arrival_s != 0) | (outputs > 0)
            arrival_s = np.where(sent, arrival_s - arrival_s[sent].min(initial=math.inf), 0)
        else:
            rate, burstiness = _number(result, "request_rate", None), _number(result, "burstiness", 1.0)
            arrival_s = draw_arrivals_s(len(prompts), rate, burstiness)
        concurrency = whole_number("max_concurrency", _number(result, "max_concurrency", 0), 0, MAX_REQUESTS)
        return make_workload(
            arrival_s, prompts, outputs, max_concurrency=concurrency or None, name_row="request {}".format
        )
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _number(result: BenchResult, key: str, default: float | None) -> float:
    value = default if result.get(key) is None else result[key]
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{key} is {'missing' if value is None else f'{value!r:.40}'}; give a number.") from None


def _numbers(result: BenchResult, key: str) -> Float[np.ndarray, " requests"]:
    try:
        numbers = np.array(result[key], dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{key} must be a list of numbers ({error}).") from None
    if numbers.ndim != 1 or len(numbers) != len(result["input_lens"]):
        raise InputError(f"{key} must be a list with one number for each request, as input_lens is.")
    return numbers
