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
    trace_columns: str | None = None,
    trace_time_unit: str | None = None,
    **shape: Any,
) -> Workload:
    """Read a trace, or else generate requests.

    The arguments are the fields of `jaxsim.settings.LoadConfig`. Those in `shape` go to `generate`, unless None.
    """
    given = {name: value for name, value in shape.items() if value is not None}
    if trace is None:
        if num_prompts is None or not {"input_len", "output_len"} <= given.keys():
            raise InputError("Give a load: --trace FILE, or --input-len, --output-len and --num-prompts.")
        if trace_block_size is not None:
            raise InputError("--trace-block-size needs --trace. The engine's own is --block-size.")
        if trace_columns or trace_time_unit:
            raise InputError("--trace-columns and --trace-time-unit need --trace.")
        workload = generate(num_prompts, **given)
    elif unused := [name for name in given if name != "request_rate" or isinstance(trace, Workload)]:
        flags = ", ".join("--" + name.replace("_", "-") for name in unused)
        raise InputError(f"{flags} cannot go with --trace. To change a trace's pace, use --rate-scale.")
    elif isinstance(trace, Workload):
        workload = _first_requests(trace, num_prompts, "the workload")
    else:
        whole = trace_of(trace, trace_block_size, trace_columns, trace_time_unit, **given)
        workload = _first_requests(whole, num_prompts, str(trace))
    workload = workload.at_rate(rate_scale)
    return workload if max_concurrency is None else workload.closed_loop(max_concurrency)


def _first_requests(workload: Workload, count: int | None, source: str) -> Workload:
    if count is None:
        return workload
    if count > len(workload):
        raise InputError(f"--num-prompts is {count:,}, but {source} has only {len(workload):,} requests.")
    return workload.head(count)


def trace_of(
    trace: str | Path,
    block_size: int | None,
    columns: str | None,
    time_unit: str | None,
    request_rate: float | None = None,
) -> Workload:
    """`read_trace`, with the columns named as in "time=sent at,input=in,output=out"."""
    pairs = [[part.strip() for part in pair.split("=", 1)] for pair in columns.split(",")] if columns else []
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"--trace-columns {columns}: give names as in time=sent_at,input=tokens_in,output=tokens_out.")
    names = {role.lower(): name for role, name in pairs}
    return read_trace(trace, block_size, columns=names, time_unit=time_unit, request_rate=request_rate)


def slo_of(goodput: str | Sequence[str] | None) -> Slo | None:
    """Read an SLO from limits in milliseconds, such as "ttft:500 tpot:50". Without any, it is None."""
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
