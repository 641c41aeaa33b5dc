"""Reading a table of any format, which is told by its content. Parquet and DataFrames are read here."""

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
from jaxsim.tables.cells import Cells, Chunk, Wanted, wanted_indices
from jaxsim.tables.delimited import read_delimited
from jaxsim.tables.json_rows import parse_json_lines, rows_of_objects
from jaxsim.tables.text import check_rows, text_blocks

_JSON_LINES = re.compile(rb"(?:\s|(?:#|//|```).*)*+\{.*\S")  # After any comments, more than a brace on a line.
_PARQUET_MAGIC = b"PAR1"
_PARQUET_CHUNK_ROWS = 2**18
_FRAME = "The DataFrame"


def read_table(source: Any, what: str, wanted: Wanted = None) -> Cells:
    """Read a table, without parsing its cells.

    Args:
        source: The path of a CSV, JSON or Parquet file, or a DataFrame or an Arrow table.
        what: What it should be, for messages, such as "a trace".
        wanted: The `plain_name`s of the columns to keep, which also tell a header from a title. By default, all.

    Returns:
        The cells, for `numbers`, `id_lists` and `since_earliest_s` to parse.
    """
    cells = _read_file(Path(source), what, wanted) if isinstance(source, str | Path) else _read_frame(source, wanted)
    check_rows(cells.source, len(cells))
    return cells


def _read_file(path: Path, what: str, wanted: Wanted) -> Cells:
    source = str(path)
    if _is_parquet(path, what):
        return Cells.from_chunks(source, _parquet_chunks(path, wanted), line_word="row")
    with closing(text_blocks(path, what)) as blocks:
        first = next(blocks, None)
        if first is None or not first.data.strip():
            raise InputError(f"{path} is empty. Give {what}.")
        if _JSON_LINES.match(first.data):
            return Cells.from_chunks(
                source, (parse_json_lines(each, wanted, source) for each in chain([first], blocks))
            )
        if starts_as_json(first.data):
            return Cells.from_chunks(source, [rows_of_objects(read_json_objects(path, what), wanted, source)])
        return read_delimited(first, blocks, wanted, source)


def _is_parquet(path: Path, what: str) -> bool:
    if not path.is_file():
        return False
    with opened(path, what) as stream:
        return stream.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _parquet_chunks(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            check_rows(path, file.metadata.num_rows)
            names, first = file.schema_arrow.names, 1
            indices = wanted_indices(names, wanted, str(path))
            yield Chunk(names, dict.fromkeys(indices, pa.nulls(0)), np.zeros(0, np.int32))  # It may have no rows.
            for batch in file.iter_batches(_PARQUET_CHUNK_ROWS, columns=[names[index] for index in indices.values()]):
                columns = {name: _decoded(batch[names[index]]) for name, index in indices.items()}
                yield Chunk(names, columns, np.arange(first, first + len(batch), dtype=np.int32))
                first += len(batch)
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
    check_rows(_FRAME, len(frame))
    if frame.index.name is not None and frame.index.name not in frame:
        frame = frame.reset_index()
    names = list(map(str, frame.columns))
    columns = {}
    for name, index in wanted_indices(names, wanted, _FRAME).items():
        try:
            column = pa.array(frame.iloc[:, index], from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Of several types, or of unsigned 64-bit hashes.
            column = pa.array(frame.iloc[:, index].astype("string"), from_pandas=True)
        columns[name] = _decoded(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    return Cells.from_chunks(_FRAME, [Chunk(names, columns, np.arange(len(frame), dtype=np.int32))], line_word="row")


def _decoded(column: pa.Array) -> pa.Array:
    """A column with its values in place of any categorical codes."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
