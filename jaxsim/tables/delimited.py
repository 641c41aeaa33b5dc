"""Reading CSV with any usual separator, and perhaps a title above its header.

Arrow parses each block in which every line is one whole row. The `csv` module parses any other: it is slower, but it
is strict about quotes and can name the line at fault.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jaxsim.errors import InputError
from jaxsim.tables.cells import Cells, Chunk, Wanted, plain_name, wanted_indices
from jaxsim.tables.text import HEADER_WITHIN_LINES, MAX_LINE_BYTES, TextBlock, is_comment

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_NAME = re.compile(r"[^\W\d][^,;\t|]*")
_TOTALS = re.compile(r"""[\s,;|"]*(?:grand\s)?(?:totals?|sum|average|mean)[\s:"]*[,;\t|]""", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_delimited(first: TextBlock, others: Iterable[TextBlock], wanted: Wanted, source: str) -> Cells:
    """The rows under the header, which is in the `first` block."""
    csv.field_size_limit(MAX_LINE_BYTES)
    opening = first.data.split(b"\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]
    header = _find_header([line.decode() for line in opening], wanted, source)
    indices = wanted_indices(header.names, wanted, f"{source}, line {header.line}")
    header_bytes = sum(len(line) + 1 for line in opening[: header.line])
    chunks = []
    for block in chain([TextBlock.of(first.data[header_bytes:], header.line + 1)], others):
        chunks.append(_parse_with_arrow(block, header, indices) or _parse_by_line(block, header, indices, source))
    _refuse_totals(block, source)
    return Cells.from_chunks(source, chunks, points_are_decimal=header.separator == ",")


def _find_header(opening: list[str], wanted: Wanted, source: str) -> _Header:
    """The line and separator that look most like a header's, among a file's `opening` lines."""
    candidates = []
    for separator in _SEPARATORS:
        rows = [_split(line, separator) for line in opening]
        widths = Counter(len(cells) for cells in rows if _count(_NUMBER, cells))
        usual_width = max(widths, key=lambda width: (widths[width], width), default=None)
        for line, cells in enumerate(rows, 1):
            known = sum(plain_name(cell) in (wanted or ()) for cell in cells)
            if known < 2:
                known = 0  # One known name may be a word of the title.
            words = _count(_NAME, cells)
            if known or (words >= 2 and not _count(_NUMBER, cells)):
                score = (known, not is_comment(opening[line - 1]), len(cells) == usual_width, words, -line)
                candidates.append((score, _Header(line, separator, cells)))
    if not candidates:
        start = next((line for line in opening if line.strip()), "")
        raise InputError(
            f"{source} has no header: it starts {start[:40]!r}. "
            "Name the columns in a first line, with commas, semicolons or tabs between them."
        )
    _, header = max(candidates, key=lambda candidate: candidate[0])
    # Sorting a file's lines moves its header down, and the rows above it must not pass for a title.
    for line, text in enumerate(opening[: header.line - 1], 1):
        if _count(_NUMBER, _split(text, header.separator)) >= 2 and not is_comment(text):
            raise InputError(f"{source}, line {line}: a row of numbers stands above the header; put the header first.")
    return header


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _count(pattern: re.Pattern[str], cells: list[str]) -> int:
    return sum(pattern.fullmatch(cell) is not None for cell in cells)


def _parse_with_arrow(block: TextBlock, header: _Header, indices: dict[str, int]) -> Chunk | None:
    """The block's rows, or None unless every line is one whole row."""
    if not indices:
        return Chunk(header.names, {}, block.lines)
    # Arrow would keep a quote that follows a space as part of the cell.
    if block.has_open_quote or (b'"' in block.data and f'{header.separator} "'.encode() in block.data):
        return None
    names = [str(index) for index in range(len(header.names))]
    kept = [names[index] for index in indices.values()]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(block.data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(block.data) + 1, column_names=names),
            arrow_csv.ParseOptions(delimiter=header.separator),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(kept, pa.string()),
                include_columns=kept,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != block.line_count:
        return None
    columns = [pc.ascii_trim_whitespace(column.chunk(0)) for column in table.columns]
    # Any column without an empty cell shows that no row is empty.
    if not any(pc.min(pc.binary_length(column), skip_nulls=False).as_py() for column in columns):
        return None
    return Chunk(header.names, dict(zip(indices, columns, strict=True)), block.lines)


def _parse_by_line(block: TextBlock, header: _Header, indices: dict[str, int], source: str) -> Chunk:
    """The block's rows, less the empty ones and comments."""
    text = io.StringIO(block.data.decode())
    reader = csv.reader(text, delimiter=header.separator, skipinitialspace=True, strict=True)
    width, wanted_width = len(header.names), max(indices.values()) + 1
    rows: list[list[str]] = []
    lines, line = [], block.first_line

    def wrong_width(cells: list[str], remedy: str) -> InputError:
        return InputError(f"{source}, line {line}: the row has {len(cells)} cells and the header {width}; {remedy}")

    try:
        for cells in reader:
            # A whole row is data even if it starts as a comment does, as with an id of "#1".
            if "".join(cells).strip() and not (len(cells) < wanted_width and is_comment(cells[0])):
                ends_file = reader.line_num == block.line_count and not block.data.endswith(b"\n")
                if ends_file and len(cells) < min(width, len(rows[-1]) if rows else wanted_width):
                    raise wrong_width(cells, "is the file cut short?")
                if "".join(cells[width:]).strip():
                    raise wrong_width(cells, f"quote a cell that holds {header.separator!r}.")
                rows.append(cells)
                lines.append(line)
            line = block.first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; check the quotes.") from None
    columns = {
        name: pa.array([(cells[index].strip() or None) if index < len(cells) else None for cells in rows], pa.string())
        for name, index in indices.items()
    }
    return Chunk(header.names, columns, np.array(lines, np.int32))


def _refuse_totals(last_block: TextBlock, source: str) -> None:
    """Refuse a last row of totals. The raw line is searched, since the label may be in a column that is not read."""
    filled = last_block.data.rstrip(b'\n\t ,;|"`')
    if _TOTALS.match(filled.rpartition(b"\n")[2].decode()):
        line = last_block.first_line + filled.count(b"\n")
        raise InputError(f"{source}, line {line}: the last row holds totals; remove it.")
