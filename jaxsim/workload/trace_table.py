"""From a table of requests to a workload."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsim import tables
from jaxsim.errors import InputError
from jaxsim.workload.block_size import checked_block_size, infer_block_size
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


class UnknownTimeUnitError(InputError):
    """Nothing in a trace settles the unit of its times."""


def table_workload(
    source: Any, block_size: int | None, columns: Mapping[str, str], time_unit: str | None, request_rate: float | None
) -> tuple[Workload, bool]:
    """All the rows, and whether those without output are requests that failed when they were recorded."""
    if time_unit is not None and time_unit not in TICKS_PER_S:
        raise InputError(f"{time_unit!r} is not a unit of time. {_ASK_FOR_UNIT}")
    cells = tables.read_table(source, "a trace", wanted_columns(columns))
    names = choose_columns(cells, columns, ("input", "output", *(("time",) if request_rate is None else ())))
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
    lengths = (_numbers(cells, names[role], "a number of tokens", counts=True) for role in ("input", "output"))
    workload = make_workload(arrival_s, next(lengths), next(lengths), name_row=cells.name_row)
    if "ids" in names:
        workload = replace(workload, prefixes=_prefixes(cells, names["ids"], workload, block_size))
    return workload, is_burstgpt(cells)


def _numbers(cells: tables.Cells, name: str, what: str, *, counts: bool) -> Float[np.ndarray, " rows"]:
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
        days = " If these are a spreadsheet's days, format them as dates." if 4e4 < earliest < 6e4 else ""
        raise UnknownTimeUnitError(
            f"{cells.source} does not say in what unit {cells.spelling[name]} is; "
            f"it runs from {earliest:.15g} to {times.max():.15g}. {_ASK_FOR_UNIT}{days}"
        )
    if time_unit is None and (as_unix := unix_time_unit(earliest)) not in (None, unit):
        raise InputError(
            f"{cells.name_row(int(times.argmin()))}: {earliest:.0f} looks like a Unix time in {as_unix}, "
            f"but this column should be in {unit}. {_ASK_FOR_UNIT}"
        )
    ticks = TICKS_PER_S[unit or "s"]
    return (times - earliest if earliest / ticks >= 1e8 else times) / ticks


def _prefixes(cells: tables.Cells, name: str, workload: Workload, block_size: float | None) -> PrefixTree | None:
    ids, id_counts = tables.id_lists(cells, name)
    if block_size is None and BLOCK_SIZE in cells.columns:
        sizes = _numbers(cells, BLOCK_SIZE, "a number of tokens", counts=True)
        if (sizes != (block_size := sizes[0])).any():
            raise cells.refusal(BLOCK_SIZE, int((sizes != block_size).argmax()), "give every row the same")
    cells.columns.clear()  # Sorting the ids needs the room.
    prompts, outputs = np.asarray(workload.prompt_tokens), np.asarray(workload.output_tokens)
    counts = np.where(prompts > 0, id_counts, 0)
    if not counts.any():
        return None
    if block_size is None:
        size = infer_block_size(prompts, counts, cells.source, cells.name_row)
    else:
        size = checked_block_size(block_size, prompts, outputs, counts, cells.name_row)
    return tree_from_ids(ids, id_counts, size, prompts)
