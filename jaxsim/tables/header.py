"""Finding a CSV file's header and separator, under whatever title."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from jaxsim.errors import InputError
from jaxsim.tables.cells import Wanted, plain_name
from jaxsim.tables.text import is_remark

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_NAME = re.compile(r"[^\W\d][^,;\t|]*")


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def find_header(opening: list[str], wanted: Wanted, source: str) -> Header:
    """The line that names most of the wanted columns; or else the first that names most and is as wide as the rows."""
    ranks = {}
    rows = {separator: [_cells(line, separator) for line in opening] for separator in _SEPARATORS}
    for separator, table in rows.items():
        widths = Counter(len(cells) for cells in table if any(map(_NUMBER.fullmatch, cells)))
        width = max(widths, key=lambda each: (widths[each], each), default=None)
        for line, cells in enumerate(table, 1):
            named = sum(plain_name(cell) in (wanted or ()) for cell in cells)
            words = sum(bool(_NAME.fullmatch(cell)) for cell in cells)
            if named >= 2 or (words >= 2 and not any(map(_NUMBER.fullmatch, cells))):
                is_plain = not is_remark(opening[line - 1])
                ranks[line, separator] = (named if named >= 2 else 0, is_plain, len(cells) == width, words, -line)
    if not ranks:
        first = next((line for line in opening if line.strip()), "")
        raise InputError(
            f"{source} has no header: it starts {first[:40]!r}. "
            "Name the columns in a first line, with commas, semicolons or tabs between them."
        )
    line, separator = max(ranks, key=ranks.__getitem__)
    # Sorting a file's lines moves its header down, and the rows above it must not pass for a title.
    for number, cells in enumerate(rows[separator][: line - 1], 1):
        if sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 2 and not is_remark(opening[number - 1]):
            raise InputError(
                f"{source}, line {number}: a row of numbers stands above the header; put the header first."
            )
    return Header(line, separator, rows[separator][line - 1])


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]
