"""A workload and an SLO, from values named and written as the flags of `jaxsim simulate` are."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxsim.errors import InputError
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload, generate, read_trace


def workload_of(
    trace: str | Path | Workload | None = None,
    trace_block_size: int | None = None,
    num_prompts: int | None = None,
    rate_scale: float = 1.0,
    max_concurrency: int | None = None,
    **shape: Any,
) -> Workload:
    """From a trace, or else from `shape`, the settings of `generate`. One that is None keeps its default."""
    given = {name: value for name, value in shape.items() if value is not None}
    if trace is None:
        if num_prompts is None or not {"input_len", "output_len"} <= given.keys():
            raise InputError("Give a load: --trace FILE, or --input-len, --output-len and --num-prompts.")
        if trace_block_size is not None:
            raise InputError("--trace-block-size needs --trace. The engine's own is --block-size.")
        workload = generate(num_prompts, **given)
    elif given:
        flags = ", ".join("--" + name.replace("_", "-") for name in given)
        raise InputError(f"{flags} cannot go with --trace. To change a trace's pace, use --rate-scale.")
    else:
        workload = trace if isinstance(trace, Workload) else read_trace(trace, trace_block_size)
        if num_prompts is not None and num_prompts > len(workload):
            name = "the workload" if trace is workload else trace
            raise InputError(f"--num-prompts is {num_prompts:,}, but {name} has only {len(workload):,} requests.")
        workload = workload if num_prompts is None else workload.head(num_prompts)
    workload = workload.at_rate(rate_scale)
    return workload if max_concurrency is None else workload.closed_loop(max_concurrency)


def slo_of(goodput: str | Sequence[str] | None) -> Slo | None:
    """From limits in milliseconds, such as "ttft:500 tpot:50"."""
    text = goodput if isinstance(goodput, str) else " ".join(goodput or [])
    limits_s = {}
    for limit in text.replace(",", " ").split():
        name, _, milliseconds = limit.lower().partition(":")
        if name not in ("ttft", "tpot", "e2el") or f"{name}_s" in limits_s:
            raise InputError(f"--goodput {limit}: give each of ttft, tpot and e2el at most once, as in ttft:500.")
        try:
            limit_s = float(milliseconds) / 1e3
        except ValueError:
            limit_s = math.nan
        if not 0 < limit_s < math.inf:
            raise InputError(f"--goodput {limit}: an SLO is a positive number of milliseconds, as in {name}:500.")
        limits_s[f"{name}_s"] = limit_s
    return Slo(**limits_s) if limits_s else None
