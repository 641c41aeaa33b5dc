"""Applying a `Calibration` to the operators' times."""

from typing import Any

import numpy as np

from jaxsim.costs import Calibration
from jaxsim.costs.calibration import LARGE_STEP_TOKENS
from jaxsim.costs.monotone import Sizes
from jaxsim.costs.numbers import stack
from jaxsim.costs.pack.work import Times
from jaxsim.step.communication import Exchange
from jaxsim.step.cost import GRIDS
from jaxsim.step.kernel_times import KernelTimes

_ATTENTION_CONSTANTS = (0, 2, 5)  # Among the columns of `Attention.by_decodes`.


def calibrated(kernels: KernelTimes, exchanged_s: dict[Exchange, Times], terms: Calibration) -> KernelTimes:
    """With the exchanges and the host's time among the operators."""
    times_s = {
        size: {name: _kernel_s(name, size, time_s, terms) for name, time_s in sorted(by_name.items())}
        for size, by_name in kernels.operators_s.items()
    }
    times_s["sequences"]["host"] = terms.step_s + terms.sequence_s * GRIDS["sequences"].ends
    for (name, size, *_), time_s in sorted(exchanged_s.items()):
        if name.endswith("all_reduce"):
            factors = terms.all_reduce_latency, terms.small_all_reduce, terms.large_all_reduce
            time_s = _in_parts_s(time_s, GRIDS[size].ends, *factors)
        times_s[size][name] = times_s[size].get(name, 0) + time_s
    is_constant = np.isin(np.arange(kernels.by_decodes.shape[-1]), _ATTENTION_CONSTANTS)
    return KernelTimes(
        times_s,
        terms.decode_attention * (1 + (terms.attention_launch - 1) * is_constant) * kernels.by_decodes,
        # The second is a share of the prefill's time, which is scaled already.
        stack([terms.decode_attention, 1.0]) * kernels.by_prefill_tokens,
        terms.prefill_attention * kernels.by_chunk,
        terms.prefill_attention * kernels.prefill_launch_s,
    )


def _kernel_s(name: str, size: str, time_s: Times, terms: Calibration) -> Times:
    if size == "sequences":
        return terms.head * time_s
    if name == "experts":
        return terms.moe * _in_parts_s(time_s, GRIDS[size].ends, terms.moe_launch, 1.0, terms.large_moe)
    if name == "router":
        return terms.moe * time_s
    return terms.dense * (time_s + (terms.large_dense - 1) * _rise_s(time_s, GRIDS[size].ends, LARGE_STEP_TOKENS))


def _in_parts_s(time_s: Times, tokens: Sizes, launch: Any, small: Any, large: Any) -> Times:
    """Each part of the rise is scaled, so the time still never falls."""
    rise_s, large_s = (_rise_s(time_s, tokens, start) for start in (0, LARGE_STEP_TOKENS))
    return launch * time_s + (small - launch) * rise_s + (large - small) * large_s


def _rise_s(time_s: Times, tokens: Sizes, start: int) -> Times:
    return (time_s - time_s[tuple(np.argwhere(tokens == start)[0])]) * (tokens > start)
