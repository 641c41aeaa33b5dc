"""Telling what kind of table a file holds, and reading the kinds whose columns have types."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxsim.errors import InputError
from jaxsim.files import opened, read_json_objects, starts_as_json
from jaxsim.tables.cells import Block, Cells, Wanted, wanted_places
from jaxsim.tables.delimited import read_delimited
from jaxsim.tables.records import from_records, read_json_lines
from jaxsim.tables.text import check_rows, runs_of_lines

_JSON_LINES = re.compile(rb"(?:\s|(?:#|//|```).*)*+\{.*\S")


def read_table(source: Any, what: str, wanted: Wanted = None) -> Cells:
    """A file that should be `what`, such as "a trace", or a DataFrame or Arrow table.

    `wanted` holds the `plain_name`s of the columns to keep, if not all. They also tell the header from a title.
    """
    cells = _read_file(Path(source), what, wanted) if isinstance(source, str | Path) else _read_frame(source, wanted)
    check_rows(cells.source, len(cells))
    return cells


def _read_file(path: Path, what: str, wanted: Wanted) -> Cells:
    if _is_parquet(path, what):
        return Cells.of(str(path), "typed", _parquet_blocks(path, wanted))
    with closing(runs_of_lines(path, what)) as runs:  # type: ignore[type-var]
        first = next(runs, None)
        if first is None or not first.data.strip():
            raise InputError(f"{path} is empty. Give {what}.")
        if _JSON_LINES.match(first.data):
            return Cells.of(
                str(path), "json", (read_json_lines(run, wanted, str(path)) for run in chain([first], runs))
            )
        if starts_as_json(first.data):
            return Cells.of(str(path), "json", [from_records(read_json_objects(path, what), wanted, str(path))])
        return read_delimited(first, runs, wanted, str(path))


def _is_parquet(path: Path, what: str) -> bool:
    if not path.is_file():
        return False
    with opened(path, what) as stream:
        return stream.read(4) == b"PAR1"


def _parquet_blocks(path: Path, wanted: Wanted) -> Iterator[Block]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            check_rows(path, file.metadata.num_rows)
            names, first = file.schema_arrow.names, 1
            places = wanted_places(names, wanted, str(path))
            yield Block(names, dict.fromkeys(places, pa.nulls(0)), np.zeros(0, np.int32))
            for batch in file.iter_batches(2**18, columns=[names[place] for place in places.values()]):
                columns = {name: _plain(batch[names[place]]) for name, place in places.items()}
                yield Block(names, columns, np.arange(first, first := first + len(batch), dtype=np.int32))
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is a Parquet file that is cut short, damaged or packed again: {cause}") from error


def _read_frame(frame: Any, wanted: Wanted) -> Cells:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        try:
            frame = pa.table(frame).to_pandas()
        except (TypeError, ValueError) as error:
            raise InputError(f"Give a path or a DataFrame, not this {type(frame).__name__} ({error}).") from error
    check_rows("The DataFrame", len(frame))
    if frame.index.name is not None and frame.index.name not in frame:
        frame = frame.reset_index()
    names = list(map(str, frame.columns))
    columns = {}
    for name, place in wanted_places(names, wanted, "The DataFrame").items():
        try:
            column = pa.array(frame.iloc[:, place], from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Of several types, or of unsigned 64-bit hashes.
            column = pa.array(frame.iloc[:, place].astype("string"), from_pandas=True)
        columns[name] = _plain(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    return Cells.of("The DataFrame", "typed", [Block(names, columns, np.arange(len(frame), dtype=np.int32))])


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
