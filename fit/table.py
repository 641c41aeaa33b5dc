"""A file of measured times, with an account of every row that is left out."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.specs.names import nearest
from jaxsim.tables import Cells, numbers, read_table

S_PER_US = 1e-6
S_PER_MS = 1e-3

_LARGEST_SIZE = 2**40
_EMPTY = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"]


def read_csv(path: Path, *, dtype: type[str] | None = None, nrows: int | None = None) -> pd.DataFrame:
    """Any table, indexed by line number, with its names in snake case and its numbers as Python spells them.

    A column is text unless all of it is numbers or truth values, or if `dtype` says so.
    """
    cells = read_table(path, "a table of measurements")
    names = {name: re.sub(r"[\s()\[\]-]+", "_", cells.spelling[name].lower()).strip("_# ") for name in cells.columns}
    if nrows == 0 or not len(cells):
        return pd.DataFrame(columns=list(names.values()))
    rows = pd.DataFrame({spelled: _column(cells, name, dtype is str) for name, spelled in names.items()})
    return rows.set_axis(cells.lines.astype(int)).dropna(how="all")[:nrows]


def _column(cells: Cells, name: str, as_text: bool) -> pd.Series:
    stored = pd.concat([part.to_pandas() for part in cells.columns[name]], ignore_index=True)
    text = stored.astype("string").replace(_EMPTY, None)
    values = pd.Series(numbers(cells, name))
    if not as_text and (values.notna() == text.notna()).all():
        return values.astype(int) if values.abs().lt(2**53).all() and values.mod(1).eq(0).all() else values
    if not as_text and text.str.lower().isin(["true", "false"]).all():
        return text.str.lower().eq("true").astype(bool)
    respelled = values.notna() & (pd.to_numeric(text, errors="coerce").astype(float).round(6) != values.round(6))
    return text.mask(respelled, values.astype("string")).astype(object).where(text.notna(), math.nan)


def leave_out(rows: pd.DataFrame, reason: str, provenance: Provenance) -> None:
    """Count `rows` as unusable, each under its `file`."""
    for file, count in rows.file.value_counts().items():
        key = f"{file}: {reason}"
        provenance.unusable_rows[key] = provenance.unusable_rows.get(key, 0) + count


class Table:
    """A file's usable `rows`, indexed by line number. A malformed cell is an error; a failed measurement is counted."""

    def __init__(self, path: Path, rows: pd.DataFrame, provenance: Provenance) -> None:
        if rows.empty:
            raise InputError(f"{path} has no rows under its header. Leave it out.")
        self.path, self.rows, self.provenance = path, rows, provenance
        self.name = "/".join(path.resolve().parts[-3:])  # The same on every machine.
        provenance.sha256[self.name] = hashlib.sha256(path.read_bytes()).hexdigest()

    def parse(self, *, sizes: Sequence[str] = (), numbers: Sequence[str] = (), labels: Sequence[str] = ()) -> None:
        """Require these columns. Sizes are whole, numbers may be empty, and a row without a label is left out."""
        self.require_columns([*labels, *sizes, *numbers])
        parsed: dict[str, pd.Series] = {
            label: self.rows[label].astype("string").str.strip().str.lower() for label in labels
        }
        for column in [*sizes, *numbers]:
            values = pd.to_numeric(self.rows[column], errors="coerce").astype(float)
            if column in sizes:
                self.require(
                    column, values.between(0, _LARGEST_SIZE) & (values % 1 == 0), "a whole number of at least 0"
                )
            else:
                self.require(column, values.notna() | self.rows[column].isna(), "a number")
            parsed[column] = values.astype(int) if column in sizes else values
        self.rows = self.rows.assign(**parsed)
        self.drop(self.rows[list(labels)].isna().any(axis=1), "no name")

    def require_columns(self, wanted: Sequence[str]) -> None:
        for column in wanted:
            if (count := list(self.rows).count(column)) != 1:
                hint = nearest(column, set(map(str, self.rows)) - set(wanted))
                raise InputError(
                    f"{self.path} has {'more than one' if count else 'no'} column {column!r}. "
                    f"{hint}Its header must name {', '.join(wanted)}."
                )

    def require(self, column: str, good: pd.Series, expected: str) -> None:
        if not good.all():
            line = good.index.tolist()[good.argmin()]
            cell = self.rows[column][line]
            is_units = line == self.rows.index[0] and not re.search(r"\d", "".join(map(str, self.rows.iloc[0])))
            raise InputError(
                f"{self.path}, line {line}: {column} is {'' if pd.isna(cell) else str(cell)!r}; it must be {expected}."
                + (" If this row holds units, remove it." if is_units else "")
            )

    def drop_untimed(self, *times: str) -> None:
        measured = self.rows[list(times)]
        self.drop(~((measured > 0) & (measured < math.inf)).all(axis=1), "no positive time")

    def drop(self, unusable: pd.Series, reason: str) -> None:
        if unusable.any():
            leave_out(self.rows[unusable].assign(file=self.name), reason, self.provenance)
            self.rows = self.rows[~unusable]
