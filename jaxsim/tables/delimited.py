"""CSV. Arrow reads each run of lines that is regular; Python reads one that is not, and can name the line at fault."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jaxsim.errors import InputError
from jaxsim.tables.cells import Block, Cells, Wanted, wanted_places
from jaxsim.tables.header import Header, find_header
from jaxsim.tables.text import HEADER_WITHIN_LINES, MAX_LINE_BYTES, Lines, is_remark

_TOTALS = re.compile(r"""[\s,;|"]*(?:grand\s)?(?:totals?|sum|average|mean)[\s:"]*[,;\t|]""", re.IGNORECASE)


def read_delimited(first: Lines, others: Iterable[Lines], wanted: Wanted, source: str) -> Cells:
    opening = first.data.split(b"\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]
    header = find_header([line.decode() for line in opening], wanted, source)
    places = wanted_places(header.names, wanted, f"{source}, line {header.line}")
    body = Lines.of(first.data[sum(len(line) + 1 for line in opening[: header.line]) :], header.line + 1)

    def blocks() -> Iterator[Block]:
        last = body
        for runs in ([body], others):
            for last in runs:
                yield _regular(last, header, places) or _irregular(last, header, places, source)
        _check_for_totals(last, source)

    return Cells.of(source, "csv", blocks(), points_are_decimal=header.separator == ",")


def _regular(run: Lines, header: Header, places: dict[str, int]) -> Block | None:
    """None unless every line is one whole row."""
    if not places:
        return Block(header.names, {}, run.numbers)
    if run.has_open_quote or (b'"' in run.data and f'{header.separator} "'.encode() in run.data):
        return None
    names = list(map(str, range(len(header.names))))
    kept = [names[place] for place in places.values()]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(run.data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(run.data) + 1, column_names=names),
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
    if len(table) != run.size:
        return None
    columns = [pc.ascii_trim_whitespace(column.chunk(0)) for column in table.columns]
    # Any column without an empty cell shows that no row is empty.
    if not any(_is_filled(pc.binary_length(column)) for column in columns):
        return None
    return Block(header.names, dict(zip(places, columns, strict=True)), run.numbers)


def _is_filled(lengths: pa.Array) -> bool:
    return bool(pc.min(lengths, skip_nulls=False).as_py())


def _irregular(run: Lines, header: Header, places: dict[str, int], source: str) -> Block:
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(io.StringIO(run.data.decode()), delimiter=header.separator, skipinitialspace=True, strict=True)
    width = len(header.names)
    named = max(places.values()) + 1
    rows: list[list[str]] = []
    lines, line = [], run.first
    try:
        for cells in reader:
            if "".join(cells).strip() and not (is_remark(cells[0]) and cells[0].strip() and len(cells) < named):
                is_last = reader.line_num == run.size and not run.data.endswith(b"\n")
                is_cut = is_last and len(cells) < min(width, len(rows[-1]) if rows else named)
                if is_cut or "".join(cells[width:]).strip():
                    remedy = "is the file cut short?" if is_cut else f"quote a cell that holds {header.separator!r}."
                    raise InputError(
                        f"{source}, line {line}: the row has {len(cells)} cells and the header {width}; {remedy}"
                    )
                rows.append(cells)
                lines.append(line)
            line = run.first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; check the quotes.") from None
    columns = {
        name: pa.array([(cells[place].strip() or None) if place < len(cells) else None for cells in rows], pa.string())
        for name, place in places.items()
    }
    return Block(header.names, columns, np.array(lines, np.int32))


def _check_for_totals(run: Lines, source: str) -> None:
    """Its label may stand in a column that is not read."""
    filled = run.data.rstrip(b'\n\t ,;|"`')
    if _TOTALS.match(filled[filled.rfind(b"\n") + 1 :].decode()):
        line = run.first + filled.count(b"\n")
        raise InputError(f"{source}, line {line}: the last row holds totals; remove it.")
