"""Writing a table as CSV, many times as fast as pandas does and with little memory."""

from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaxsim.files import replacing

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_ONCE = 2**16
# A spreadsheet may take any other text for a formula, a number or a date. An apostrophe before it keeps it text.
_PLAIN_TEXT = r"^($|\p{L}|[/_~]|\.\.?/)"


def write_csv(rows: "pd.DataFrame", path: str | Path) -> None:
    """Whole or not at all. NaN is an empty cell."""
    with replacing(path) as stream:
        stream.write(rows[:0].to_csv(index=False, lineterminator="\n").encode())  # Arrow would quote the names.
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = pa.Table.from_pandas(rows[first : first + _ROWS_AT_ONCE], preserve_index=False, nthreads=1)
            stream.write(csv_lines(part))


def csv_lines(table: pa.Table, *, with_header: bool = False) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    columns = {name: _kept_as_text(table[name]) for name in table.column_names}
    csv.write_csv(pa.table(columns), sink, csv.WriteOptions(include_header=with_header))
    return sink.getvalue()


def _kept_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    return pc.if_else(pc.match_substring_regex(column, _PLAIN_TEXT), column, pc.binary_replace_slice(column, 0, 0, "'"))
