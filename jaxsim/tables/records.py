"""JSON objects as rows. Arrow reads each run of lines that is regular, and Python one that is not."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from jaxsim.errors import InputError
from jaxsim.tables.cells import Block, Wanted, wanted_places
from jaxsim.tables.text import Lines, is_remark


def read_json_lines(run: Lines, wanted: Wanted, source: str) -> Block:
    return _regular(run, wanted) or from_records(_records(run, source), wanted, source)


def _regular(run: Lines, wanted: Wanted) -> Block | None:
    """None unless every line is one object, and each key keeps its spelling and its type."""
    if not run.data.startswith(b"{") or run.data.count(b"\n{") + 1 != run.size:
        return None
    try:
        options = arrow_json.ReadOptions(use_threads=False, block_size=len(run.data) + 1)
        table = arrow_json.read_json(pa.BufferReader(run.data), options)
        places = wanted_places(table.column_names, wanted, "")
    except (pa.ArrowException, InputError):
        return None
    columns = {name: table.column(place).combine_chunks() for name, place in places.items()}
    for name, column in columns.items():
        if column.type == pa.list_(pa.float64()):  # Perhaps 64-bit hashes, rounded.
            return None
        if column.type == pa.list_(pa.int64()):
            with suppress(pa.ArrowInvalid):
                columns[name] = column.cast(pa.list_(pa.uint32()))  # Lists of ids are most of a trace.
    return Block(table.column_names, columns, run.numbers) if len(table) == run.size else None


def _records(run: Lines, source: str) -> Iterable[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(run.data.decode().split("\n"), run.first):
        if is_remark(text):
            continue
        try:
            record = json.loads(text.rstrip(" ,"))
            cause = "" if isinstance(record, dict) else "it has no braces around it"
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 ", "").partition(" (char")[0]
        if cause:
            raise InputError(f"{source}, line {line}: this is not one whole JSON object ({cause}); mend or remove it.")
        yield line, record


def from_records(records: Iterable[tuple[int, dict[str, Any]]], wanted: Wanted, source: str) -> Block:
    """Every value becomes text, as in a CSV file."""
    places_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
    rows, lines = [], []
    for line, record in records:
        if (keys := tuple(record)) not in places_by_keys:
            places_by_keys[keys] = wanted_places(keys, wanted, f"{source}, line {line}")
        rows.append({name: _text(record[keys[place]]) for name, place in places_by_keys[keys].items()})
        lines.append(line)
    names = [key for keys in places_by_keys for key in keys]
    kept = dict.fromkeys(name for places in places_by_keys.values() for name in places)
    columns = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in kept}
    return Block(names, columns, np.array(lines, np.int32))


def _text(value: Any) -> str | None:
    if isinstance(value, str):
        return value.strip().encode(errors="replace").decode() or None  # JSON can hold half of a character.
    return None if value is None else json.dumps(value)
