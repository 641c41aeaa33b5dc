"""Reading a CSV of measured times, and accounting for every row that is left out."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError


class Table:
    """A file's usable `rows`, indexed by line number. A malformed cell is an error; a failed measurement is counted."""

    def __init__(
        self,
        path: Path,
        provenance: Provenance,
        *,
        sizes: Sequence[str],
        times: Sequence[str],
        labels: Sequence[str] = (),
    ) -> None:
        self.name = "/".join(path.resolve().parts[-3:])  # The same on every machine.
        self._provenance = provenance
        try:
            rows = pd.read_csv(path, skip_blank_lines=False, low_memory=False).dropna(how="all")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. The profile needs this file.") from error
        except ValueError as error:
            raise InputError(f"{path} is not a CSV table: {str(error).strip()}.") from error
        if not pd.api.types.is_integer_dtype(rows.index):  # pandas takes surplus cells for an index.
            raise InputError(f"{path}, line 2: there are more cells than the header names.")
        wanted = [*labels, *sizes, *times]
        if missing := [column for column in wanted if column not in rows]:
            raise InputError(f"{path} has no column {missing[0]!r}. It needs {', '.join(wanted)}.")
        provenance.sha256[self.name] = hashlib.sha256(path.read_bytes()).hexdigest()

        self.rows = rows = rows[wanted].set_axis(rows.index + 2)
        for column in [*sizes, *times]:
            numbers = pd.to_numeric(rows[column], errors="coerce").astype(float)
            is_size = column in sizes
            good = numbers.between(0, 2**31) & (numbers % 1 == 0) if is_size else numbers.notna() | rows[column].isna()
            if not good.all():
                line, cell = next(iter(rows[column][~good].fillna("").items()))
                expected = "a whole number of at least 0" if is_size else "a number"
                raise InputError(f"{path}, line {line}: {column} is '{cell}'; it must be {expected}.")
            rows[column] = numbers.astype(int) if is_size else numbers
        self.drop(rows[list(labels)].isna().any(axis=1), "no name")
        measured = self.rows[list(times)]
        self.drop(~((measured > 0) & (measured < math.inf)).all(axis=1), "no positive time")

    def drop(self, unusable: pd.Series, reason: str) -> None:
        if unusable.any():
            self._provenance.unusable_rows[f"{self.name}: {reason}"] = int(unusable.sum())
            self.rows = self.rows[~unusable]
