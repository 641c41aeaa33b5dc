"""A table's cells as they were stored, with the line that each row came from."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxsim.errors import InputError

Wanted = Collection[str] | None  # The plain names of the columns to keep, or None for all.


class Chunk(NamedTuple):
    """Consecutive rows of a table."""

    names: Sequence[str]  # Of all the columns, as they are spelled.
    columns: dict[str, pa.Array]  # The wanted ones, by plain name.
    lines: Int[np.ndarray, " rows"]


@dataclass
class Cells:
    """A table whose cells have not yet been parsed as numbers or dates.

    Attributes:
        source: The file's name, for messages.
        spelling: Every column's name as it was written, wanted or not, by its `plain_name`.
        columns: The wanted columns by plain name, each in chunks. In JSON, the type may change from chunk to chunk.
        lines: Each row's line in a text file, or its number in a table that has no lines.
        line_word: What messages call that number: "line" or "row".
        points_are_decimal: Whether "1.234" has decimals, unless the table's other numbers show otherwise.
    """

    source: str
    spelling: dict[str, str]
    columns: dict[str, list[pa.Array]]
    lines: Int[np.ndarray, " rows"]
    line_word: str
    points_are_decimal: bool

    @classmethod
    def from_chunks(
        cls, source: str, chunks: Iterable[Chunk], *, line_word: str = "line", points_are_decimal: bool = True
    ) -> "Cells":
        """Join chunks. A column that a chunk lacks is empty there."""
        chunks = list(chunks)
        spelling = {plain_name(name): name.strip() for chunk in chunks for name in chunk.names if plain_name(name)}
        columns = {
            name: [chunk.columns.get(name, pa.nulls(len(chunk.lines))) for chunk in chunks if len(chunk.lines)]
            for name in dict.fromkeys(name for chunk in chunks for name in chunk.columns)
        }
        lines = np.concatenate([np.zeros(0, np.int32), *(chunk.lines for chunk in chunks)], dtype=np.int32)
        return cls(source, spelling, columns, lines, line_word, points_are_decimal)

    def __len__(self) -> int:
        return len(self.lines)

    def name_row(self, row: int) -> str:
        """Where a row came from, such as "trace.csv, line 7"."""
        return f"{self.source}, {self.line_word} {self.lines[row]}"

    def cell(self, name: str, row: int) -> str:
        """One cell as text, or "" if it is empty."""
        for chunk in self.columns[name]:
            if row < len(chunk):
                value = chunk[row].as_py()
                return "" if value is None else str(value)
            row -= len(chunk)
        raise IndexError(row)

    def refusal(self, name: str, row: int, remedy: str) -> InputError:
        """The error for a bad cell, with its file, line, column and content."""
        cell = self.cell(name, row)
        shown = f"{cell!r:.60}" if cell else "empty"
        if row == 0 and not any(re.search(r"\d", self.cell(each, 0)) for each in self.columns):
            remedy = "if this row holds units, remove it"
        return InputError(f"{self.name_row(row)}: {self.spelling[name]} is {shown}; {remedy}.")


@lru_cache(4096)
def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\W_]", "", name).lower()


def wanted_indices(names: Sequence[str], wanted: Wanted, where: str) -> dict[str, int]:
    """The index of each wanted column among `names`, by its plain name. An error starts with `where`."""
    indices: dict[str, int] = {}
    for index, name in enumerate(map(plain_name, names)):
        if name in indices:
            raise InputError(f"{where}: more than one column is named {names[index].strip()!r}; keep one.")
        if name and (wanted is None or name in wanted):
            indices[name] = index
    return indices


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def as_numpy(array: pa.Array) -> np.ndarray:
    """An Arrow array of numbers in NumPy, with NaN for null."""
    # `to_numpy` imports pandas, as any conversion from Python to Arrow does, which takes a quarter of a second.
    return array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)


def first_row(flags: pa.Array | pa.ChunkedArray) -> int:
    """The first row whose flag is true, or -1."""
    return flags.index(True).as_py()
