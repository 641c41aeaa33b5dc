"""Reading a trace, with an account of what was left out of it or assumed."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.errors import InputError, InputNote
from jaxsim.files import opened, starts_as_json
from jaxsim.workload.bench import bench_workload, has_arrivals, read_bench
from jaxsim.workload.requests import Workload

if TYPE_CHECKING:
    import pandas as pd

_FAILED = "failed when the trace was recorded (0 output tokens)"


def read_trace(
    source: "str | Path | pd.DataFrame",
    block_size: int | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    request_rate: float | None = None,
) -> Workload:
    """The requests in a CSV, JSON lines or Parquet file, a `vllm bench serve` result or a DataFrame, in its order.

    Give only what the trace leaves open: `columns` names those for "time", "input", "output" and "ids"; `time_unit` is
    "s", "ms", "us" or "ns"; `block_size` is the tokens per id; and `request_rate` draws Poisson arrivals for a table
    that has no times. An `InputNote` warns of rows left out, and its `left_out` counts them by reason.
    """
    name = str(source) if isinstance(source, str | Path) else "the DataFrame"
    if isinstance(source, str | Path) and _is_bench(Path(source)):
        if columns or time_unit or request_rate is not None:
            raise InputError(f"{name} is a benchmark's result, which fixes its columns and pace. Use --rate-scale.")
        workload, has_failures = _bench(name), True
    else:
        import pyarrow as pa  # Generated loads never need it.

        from jaxsim.workload.trace_table import table_workload

        workload, has_failures = table_workload(source, block_size, columns or {}, time_unit, request_rate)
        pa.default_memory_pool().release_unused()
    failed = int(np.count_nonzero(workload.output_tokens == 0)) if has_failures else 0
    if not failed:
        return workload
    if failed == len(workload):
        raise InputError(f"Every request of {name} {_FAILED}. Give a trace with some that completed.")
    note = f"Left out {failed:,} of the {len(workload):,} rows of {name}: they {_FAILED}."
    warnings.warn(InputNote(note, {_FAILED: failed}), stacklevel=2)
    return workload.select(np.flatnonzero(workload.output_tokens))


def _is_bench(path: Path) -> bool:
    if not path.is_file():
        return False
    with opened(path, "a trace") as stream:
        opening = stream.read(2**16)
    keys = (b'"input_lens"', b'"output_lens"', b'"total_input_tokens"')
    return starts_as_json(opening) and any(key in opening for key in keys)


def _bench(path: str) -> Workload:
    result, *others = read_bench(path)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} benchmark results. Keep the line of one.")
    workload = bench_workload(result, path)
    if not has_arrivals(result):
        limit = f", at most {places} at a time" if (places := int(workload.max_concurrency)) else ""
        note = f"The requests of {path} are sent at its request_rate of {result['request_rate']}{limit}."
        warnings.warn(InputNote(note), stacklevel=3)
    return workload
