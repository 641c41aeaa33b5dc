"""A file of measured times, with an account of every row that is left out."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError

S_PER_US = 1e-6
S_PER_MS = 1e-3

_LARGEST_SIZE = 2**40


def read_csv(path: Path, **options: Any) -> pd.DataFrame:
    """Indexed by line number, with the header in lower case."""
    try:
        rows = pd.read_csv(path, skip_blank_lines=False, skipinitialspace=True, low_memory=False, **options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. The profile needs this file.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not a CSV table: {str(error).strip()}. Save it in UTF-8, with commas and the header on line 1."
        ) from error
    if not pd.api.types.is_integer_dtype(rows.index):  # pandas takes surplus cells for an index.
        raise InputError(f"{path}, line 2: there are more cells than the header names. Put the header on line 1.")
    rows.columns = rows.columns.str.strip().str.lower()
    return rows.set_axis(rows.index + 2).dropna(how="all")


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
                raise InputError(
                    f"{self.path} has {'more than one' if count else 'no'} column {column!r}. "
                    f"Line 1 must name {', '.join(wanted)}, with commas between."
                )

    def require(self, column: str, good: pd.Series, expected: str) -> None:
        if not good.all():
            line = good.index.tolist()[good.argmin()]
            cell = self.rows[column][line]
            raise InputError(
                f"{self.path}, line {line}: {column} is '{'' if pd.isna(cell) else cell}'; it must be {expected}."
            )

    def drop_untimed(self, *times: str) -> None:
        measured = self.rows[list(times)]
        self.drop(~((measured > 0) & (measured < math.inf)).all(axis=1), "no positive time")

    def drop(self, unusable: pd.Series, reason: str) -> None:
        if unusable.any():
            leave_out(self.rows[unusable].assign(file=self.name), reason, self.provenance)
            self.rows = self.rows[~unusable]
