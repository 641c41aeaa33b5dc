"""Writing a table as CSV with Arrow, so that its text stays text in a spreadsheet."""

from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaxsim.files import replacing

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_ONCE = 2**16

# Text that a spreadsheet would run, or retype as a number, a date or a constant.
_FORMULA = r"^[\s\p{Z}\p{C}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r\n']"  # Also a reader's own apostrophe.
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|sept|oct|nov|dec"
_MONTH += "|january|february|march|april|june|july|august|september|october|november|december"
_BESIDE_DIGITS = rf"[\s\p{{Z}}\p{{Sc}}.,:/()%+\-]|{_MONTH}"
# Digits among separators, signs and months' names, with an exponent, or a date's T and Z, or AM or PM.
_NUMBER_OR_DATE = rf"^({_BESIDE_DIGITS})*\p{{Nd}}(\p{{Nd}}|{_BESIDE_DIGITS}|[et][+\-]?\d)*(z|[ap]m)?\s*$"
_CONSTANT = r"^\s*(true|false|#(n/a|null!|div/0!|value!|ref!|name\?|num!))\s*$"
_CHANGED = f"(?i){_FORMULA}|{_NUMBER_OR_DATE}|{_CONSTANT}"
_SAVED_AS_IT_WAS = r"^(0|[1-9]\d{0,10})$"  # A whole number that is shown in full, so rows still join on it.


def write_csv(rows: "pd.DataFrame", path: str | Path) -> None:
    """Write `rows` to `path`, whole or not at all. NaN becomes an empty cell."""
    with replacing(path) as stream:
        stream.write(rows[:0].to_csv(index=False, lineterminator="\n").encode())  # Arrow would quote the names.
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = pa.Table.from_pandas(rows[first : first + _ROWS_AT_ONCE], preserve_index=False, nthreads=1)
            stream.write(csv_lines(part))


def csv_lines(table: pa.Table, *, with_header: bool = False) -> pa.Buffer:
    """The CSV text of `table`, in UTF-8, under a line of column names if `with_header`."""
    sink = pa.BufferOutputStream()
    columns = {name: _kept_as_text(table[name]) for name in table.column_names}
    csv.write_csv(pa.table(columns), sink, csv.WriteOptions(include_header=with_header))
    return sink.getvalue()


def _kept_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column with an apostrophe before each text that a spreadsheet would run or retype."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    is_changed = pc.and_not(
        pc.match_substring_regex(column, _CHANGED), pc.match_substring_regex(column, _SAVED_AS_IT_WAS)
    )
    return pc.if_else(is_changed, pc.binary_replace_slice(column, 0, 0, "'"), column)
