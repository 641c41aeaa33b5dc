"""Reading a trace of any format, with a note of what was left out of it or assumed."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim.errors import InputError, InputNote
from jaxsim.files import decode, opened, read_json_objects, starts_as_json
from jaxsim.workload.bench import bench_workload, has_arrivals
from jaxsim.workload.requests import Workload

_FAILED = "failed when the trace was recorded (0 output tokens)"
_BENCH_KEYS = ('"input_lens"', '"output_lens"', '"total_input_tokens"')
_BENCH_KEYS_WITHIN_BYTES = 2**16


def read_trace(
    source: Any,
    block_size: int | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    request_rate: float | None = None,
) -> Workload:
    """Read the requests of a trace, in the order of its rows.

    The Azure, Mooncake, Bailian, BurstGPT and Vidur formats need no options. For another, give what it leaves open.

    Args:
        source: The path of a CSV, JSON or Parquet file, which may be compressed, or of a result of
            `vllm bench serve --save-detailed`; or a pandas DataFrame or an Arrow table.
        block_size: The prompt tokens that each block id stands for. By default, the trace's `block_size` column, or
            else the size that gives every prompt its number of ids.
        columns: The name of the column for any of "time", "input", "output" and "ids". By default, columns are found
            by their usual names.
        time_unit: "s", "ms", "us" or "ns", for times that are numbers. By default, the unit that the column's name
            ends in, or that the trace's format has.
        request_rate: Requests per second, to draw Poisson arrivals for a table that has no times. By default the
            table must have times.

    Returns:
        The workload. If rows are left out, an `InputNote` warns of it, and its `left_out` counts them by reason.

    Raises:
        InputError: If a row cannot be read, or could be read in two ways.
    """
    name = str(source) if isinstance(source, str | Path) else "the DataFrame"
    if isinstance(source, str | Path) and _is_bench(Path(source)):
        if columns or time_unit or request_rate is not None:
            raise InputError(f"{name} is a benchmark's result, which fixes its columns and pace. Use --rate-scale.")
        workload, marks_failures = _bench(name), True
    else:
        import pyarrow as pa  # Generated loads never need it.

        from jaxsim.workload.trace_table import table_workload

        workload, marks_failures = table_workload(source, block_size, columns or {}, time_unit, request_rate)
        pa.default_memory_pool().release_unused()
    failed = int(np.count_nonzero(workload.output_tokens == 0)) if marks_failures else 0
    if not failed:
        return workload
    if failed == len(workload):
        raise InputError(f"Every request of {name} {_FAILED}. Give a trace with some that completed.")
    note = f"Left out {failed:,} of the {len(workload):,} rows of {name}: they {_FAILED}."
    warnings.warn(InputNote(note, {_FAILED: failed}), stacklevel=2)
    return workload.select(np.flatnonzero(workload.output_tokens))


def _is_bench(path: Path) -> bool:
    """Whether a file is a result of `vllm bench serve`."""
    if not path.is_file():
        return False
    with opened(path, "a trace") as stream:
        opening = stream.read(_BENCH_KEYS_WITHIN_BYTES)
    return starts_as_json(opening) and any(key in decode(opening) for key in _BENCH_KEYS)


def _bench(path: str) -> Workload:
    results = [result for _, result in read_json_objects(path, "a result of `vllm bench serve`")]
    if len(results) > 1:
        raise InputError(f"{path} holds {len(results)} benchmark results. Keep the line of one.")
    (result,) = results
    workload = bench_workload(result, path)
    if not has_arrivals(result):
        note = f"The requests of {path} are sent at its request_rate of {result['request_rate']}"
        if workload.max_concurrency:
            note += f", at most {int(workload.max_concurrency)} at a time"
        warnings.warn(InputNote(f"{note}."), stacklevel=3)
    return workload
