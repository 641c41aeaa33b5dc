"""Reading JSON objects as the rows of a table.

Arrow parses each block in which every line is one object, and each key keeps its spelling and its type. The `json`
module parses any other: it is slower, but it keeps 64-bit hashes exact and can name the line at fault.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from jaxsim.errors import InputError
from jaxsim.tables.cells import Chunk, Wanted, wanted_indices
from jaxsim.tables.text import TextBlock, is_comment


def parse_json_lines(block: TextBlock, wanted: Wanted, source: str) -> Chunk:
    """The rows of a block that has one object on each line."""
    return _parse_with_arrow(block, wanted) or rows_of_objects(_parse_by_line(block, source), wanted, source)


def rows_of_objects(objects: Iterable[tuple[int, dict[str, Any]]], wanted: Wanted, source: str) -> Chunk:
    """A row for each (line, object). Every value becomes text, as in a CSV file."""
    indices_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
    rows, lines = [], []
    for line, values in objects:
        keys = tuple(values)
        if keys not in indices_by_keys:
            indices_by_keys[keys] = wanted_indices(keys, wanted, f"{source}, line {line}")
        rows.append({name: _as_text(values[keys[index]]) for name, index in indices_by_keys[keys].items()})
        lines.append(line)
    names = [key for keys in indices_by_keys for key in keys]
    kept = dict.fromkeys(name for indices in indices_by_keys.values() for name in indices)
    columns = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in kept}
    return Chunk(names, columns, np.array(lines, np.int32))


def _parse_with_arrow(block: TextBlock, wanted: Wanted) -> Chunk | None:
    """The block's rows, or None if Arrow cannot read them exactly."""
    if not block.data.startswith(b"{") or block.data.count(b"\n{") + 1 != block.line_count:
        return None
    try:
        options = arrow_json.ReadOptions(use_threads=False, block_size=len(block.data) + 1)
        table = arrow_json.read_json(pa.BufferReader(block.data), options)
        indices = wanted_indices(table.column_names, wanted, "")
    except (pa.ArrowException, InputError):
        return None
    if len(table) != block.line_count:
        return None
    columns = {name: table.column(index).combine_chunks() for name, index in indices.items()}
    for name, column in columns.items():
        if column.type == pa.list_(pa.float64()):  # Perhaps 64-bit hashes, rounded.
            return None
        if column.type == pa.list_(pa.int64()):
            with suppress(pa.ArrowInvalid):
                columns[name] = column.cast(pa.list_(pa.uint32()))  # Lists of ids take most of a trace's memory.
    return Chunk(table.column_names, columns, block.lines)


def _parse_by_line(block: TextBlock, source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(block.data.decode().split("\n"), block.first_line):
        if not text.strip() or is_comment(text):
            continue
        try:
            values = json.loads(text.rstrip(" ,"))
            cause = "" if isinstance(values, dict) else "it has no braces around it"
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 ", "").partition(" (char")[0]
        if cause:
            raise InputError(f"{source}, line {line}: this is not one whole JSON object ({cause}); mend or remove it.")
        yield line, values


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value.strip().encode(errors="replace").decode() or None  # JSON can hold half of a character.
    if value is None:
        return None
    text = json.dumps(value)
    if isinstance(value, float) and text[-4:-3] == "." and "e" not in text:
        return f"{text}0"  # With a fourth decimal, the point of 1.234 cannot be taken for a thousands separator.
    return text
