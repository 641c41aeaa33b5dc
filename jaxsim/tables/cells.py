"""A table's cells as they were stored, and where each row came from."""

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


class Block(NamedTuple):
    """Some rows of a table."""

    names: Sequence[str]  # Of all its columns, as they are spelled.
    columns: dict[str, pa.Array]  # The wanted ones, by plain name.
    lines: Int[np.ndarray, " rows"]


@dataclass
class Cells:
    """A column is a list of arrays. Their types may differ, as they may from one line of JSON to the next."""

    source: str
    kind: str  # "csv", "json", or "typed" for Parquet and DataFrames.
    spelling: dict[str, str]  # Of every column, wanted or not, by its plain name.
    columns: dict[str, list[pa.Array]]
    lines: Int[np.ndarray, " rows"]
    points_are_decimal: bool  # Unless its numbers show otherwise.

    @classmethod
    def of(cls, source: str, kind: str, blocks: Iterable[Block], points_are_decimal: bool = True) -> "Cells":
        parts = list(blocks)
        spelling = {plain_name(name): name.strip() for part in parts for name in part.names if plain_name(name)}
        columns = {
            name: [part.columns.get(name, pa.nulls(len(part.lines))) for part in parts if len(part.lines)]
            for name in dict.fromkeys(name for part in parts for name in part.columns)
        }
        lines = np.concatenate([np.zeros(0, np.int32), *(part.lines for part in parts)], dtype=np.int32)
        return cls(source, kind, spelling, columns, lines, points_are_decimal)

    def __len__(self) -> int:
        return len(self.lines)

    def name_row(self, row: int) -> str:
        return f"{self.source}, {'row' if self.kind == 'typed' else 'line'} {self.lines[row]}"

    def cell(self, name: str, row: int) -> str:
        for part in self.columns[name]:
            if row < len(part):
                return "" if part[row].as_py() is None else str(part[row].as_py())
            row -= len(part)
        raise IndexError(row)

    def refusal(self, name: str, row: int, remedy: str) -> InputError:
        cell = self.cell(name, row)
        is_units = row == 0 and not any(re.search(r"\d", self.cell(each, 0)) for each in self.columns)
        return InputError(
            f"{self.name_row(row)}: {self.spelling[name]} is {f'{cell!r:.60}' if cell else 'empty'}; "
            f"{'if this row holds units, remove it' if is_units else remedy}."
        )


@lru_cache(4096)
def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\W_]", "", name).lower()


def wanted_places(names: Sequence[str], wanted: Wanted, where: str) -> dict[str, int]:
    """Where each wanted column stands among `names`, by its plain name."""
    places: dict[str, int] = {}
    for place, name in enumerate(map(plain_name, names)):
        if name in places:
            raise InputError(f"{where}: more than one column is named {names[place].strip()!r}; keep one.")
        if name and (wanted is None or name in wanted):
            places[name] = place
    return places


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def as_numpy(array: pa.Array) -> np.ndarray:
    """Of numbers. `to_numpy` imports pandas, as any conversion from Python does, which takes a quarter of a second."""
    return array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)
