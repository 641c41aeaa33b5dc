"""Turning a table of requests into a workload: its arrival times, lengths and shared prefixes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim import tables
from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_TOKENS, NameRow, whole_number
from jaxsim.workload.prefix_tree import PrefixTree, tree_from_ids
from jaxsim.workload.requests import Workload, make_workload
from jaxsim.workload.synthetic import draw_arrivals_s
from jaxsim.workload.trace_columns import (
    BLOCK_SIZE,
    TICKS_PER_S,
    choose_columns,
    is_burstgpt,
    known_time_unit,
    unix_time_unit,
    wanted_columns,
)

_ASK_FOR_UNIT = f"Give --trace-time-unit (time_unit in Python): {', '.join(TICKS_PER_S)}."
_ASK_FOR_BLOCK_SIZE = "Give the tokens per id with --trace-block-size (block_size in Python)."
_SPREADSHEET_DAYS = (40_000, 60_000)  # The years 2009 to 2064, in days from 1900.
_CALENDAR_TIME_S = 1e8  # A trace that starts this late counts from an epoch, and not from its own start.

_Counts = Int[np.ndarray, " requests"]


class UnknownTimeUnitError(InputError):
    """Nothing in a trace shows the unit of its times."""


class TraceRows(NamedTuple):
    """Every row of a trace as a request."""

    workload: Workload
    marks_failures: bool  # Whether a row without output is a request that failed when it was recorded.


def table_workload(
    source: Any, block_size: int | None, columns: Mapping[str, str], time_unit: str | None, request_rate: float | None
) -> TraceRows:
    """Read a trace that is a table. The arguments are those of `read_trace`."""
    if time_unit is not None and time_unit not in TICKS_PER_S:
        raise InputError(f"{time_unit!r} is not a unit of time. {_ASK_FOR_UNIT}")
    cells = tables.read_table(source, "a trace", wanted_columns(columns))
    needed = ("input", "output", "time") if request_rate is None else ("input", "output")
    names = choose_columns(cells, columns, needed)
    if not len(cells):
        raise InputError(f"{cells.source} has no rows under its header; give at least one request.")
    if request_rate is None:
        arrival_s = _arrivals_s(cells, names["time"], time_unit)
    elif "time" in names:
        raise InputError(
            f"--request-rate cannot go with --trace {cells.source}, which has its own times. Use --rate-scale."
        )
    else:
        arrival_s = draw_arrivals_s(len(cells), request_rate)
    workload = make_workload(
        arrival_s, _tokens(cells, names["input"]), _tokens(cells, names["output"]), name_row=cells.name_row
    )
    if "ids" in names:
        workload = replace(workload, prefixes=_prefixes(cells, names["ids"], workload, block_size))
    return TraceRows(workload, marks_failures=is_burstgpt(cells))


def _tokens(cells: tables.Cells, name: str) -> Float[np.ndarray, " rows"]:
    return _numbers(cells, name, "a number of tokens", counts=True)


def _numbers(cells: tables.Cells, name: str, what: str, *, counts: bool) -> Float[np.ndarray, " rows"]:
    """A column of finite numbers. The error for any other cell asks for `what`."""
    values = tables.numbers(cells, name, counts=counts)
    if not (finite := np.isfinite(values)).all():
        raise cells.refusal(name, int(finite.argmin()), f"give {what}, or remove the row")
    return values


def _arrivals_s(cells: tables.Cells, name: str, time_unit: str | None) -> Float[np.ndarray, " rows"]:
    if tables.holds_dates(cells, name):
        return tables.since_earliest_s(cells, name)
    times = _numbers(cells, name, "a time", counts=False)
    unit, earliest = time_unit or known_time_unit(cells, name, times), times.min()
    if unit is None and times.any():
        remedy = _ASK_FOR_UNIT
        if _SPREADSHEET_DAYS[0] < earliest < _SPREADSHEET_DAYS[1]:
            remedy += " If these are a spreadsheet's days, format them as dates."
        raise UnknownTimeUnitError(
            f"{cells.source} does not say in what unit {cells.spelling[name]} is; "
            f"it runs from {earliest:.15g} to {times.max():.15g}. {remedy}"
        )
    if time_unit is None and (as_unix := unix_time_unit(earliest)) not in (None, unit):
        raise InputError(
            f"{cells.name_row(int(times.argmin()))}: {earliest:.0f} looks like a Unix time in {as_unix}, "
            f"but this column should be in {unit}. {_ASK_FOR_UNIT}"
        )
    ticks_per_s = TICKS_PER_S[unit or "s"]
    if earliest / ticks_per_s >= _CALENDAR_TIME_S:
        times -= earliest
    return times / ticks_per_s


def _prefixes(cells: tables.Cells, name: str, workload: Workload, block_size: float | None) -> PrefixTree | None:
    """The tree of shared prefixes, from a column of block ids. It empties `cells`."""
    ids, id_counts = tables.id_lists(cells, name)
    if block_size is None and BLOCK_SIZE in cells.columns:
        sizes = _tokens(cells, BLOCK_SIZE)
        block_size = sizes[0]
        if (sizes != block_size).any():
            raise cells.refusal(BLOCK_SIZE, int((sizes != block_size).argmax()), "give every row the same")
    cells.columns.clear()  # Sorting the ids needs the room.
    prompts, outputs = np.asarray(workload.prompt_tokens), np.asarray(workload.output_tokens)
    counts = np.where(prompts > 0, id_counts, 0)
    if not counts.any():
        return None
    if block_size is None:
        size = _inferred_block_size(prompts, counts, cells.source, cells.name_row)
    else:
        size = _checked_block_size(block_size, prompts, outputs, counts, cells.name_row)
    return tree_from_ids(ids, id_counts, size, prompts)


def _inferred_block_size(prompt_tokens: _Counts, id_counts: _Counts, source: str, name_row: NameRow) -> int:
    """The block size for which every prompt has ceil(tokens / size) ids."""
    at_least = np.where(id_counts > 0, -(-prompt_tokens // np.maximum(id_counts, 1)), 1)
    at_most = np.where(id_counts > 1, (prompt_tokens - 1) // np.maximum(id_counts - 1, 1), MAX_TOKENS)
    least, most = int(at_least.max()), int(at_most.min())
    if least > most:
        row = int((np.maximum.accumulate(at_least) > np.minimum.accumulate(at_most)).argmax())
        raise InputError(
            f"{name_row(row)}: {id_counts[row]} ids for {prompt_tokens[row]} tokens fit no block size "
            f"that all the rows so far fit. {_ASK_FOR_BLOCK_SIZE}"
        )
    if least == most or id_counts.max() == 1:  # With one id a prompt, all sizes mean the same.
        return least
    powers = [2**power for power in range(most.bit_length()) if 2**power >= least]
    if len(powers) != 1:
        raise InputError(f"{source}: the ids fit any block size from {least} to {most}. {_ASK_FOR_BLOCK_SIZE}")
    return powers[0]


def _checked_block_size(
    block_size: float, prompt_tokens: _Counts, output_tokens: _Counts, id_counts: _Counts, name_row: NameRow
) -> int:
    """The given block size, if every prompt's number of ids fits it."""
    size = whole_number("The trace's block size", block_size, 1, MAX_TOKENS)
    covered = id_counts.astype(np.int64) * size - prompt_tokens
    # A partly filled last block may have an id or not, and ids may go on over the output, as Vidur's do.
    misfit = (id_counts > 0) & (np.abs(covered) >= size) & (np.abs(covered - output_tokens) >= size)
    if misfit.any():
        row = int(misfit.argmax())
        raise InputError(
            f"{name_row(row)}: {id_counts[row]} ids for {prompt_tokens[row]} tokens do not fit a block size of "
            f"{size}; give one id for each block, or another block size."
        )
    return size
