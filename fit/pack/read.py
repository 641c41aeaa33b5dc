"""From files and tables to the rows that may train a pack."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.pack import COLLECTIVES, OPERATORS
from jaxsim.errors import InputError
from jaxsim.fit.pack.aiconfigurator import parquet_files, read_aiconfigurator
from jaxsim.fit.pack.usable import usable_rows, with_cached_reads
from jaxsim.specs import Gpu

_PARTS = (*OPERATORS, "collectives")  # GEMM comes first, as MLA needs it.


def read_rows(
    paths: Iterable[str | Path],
    gpu: Gpu,
    provenance: Provenance,
    collective_tables: Mapping[str, pd.DataFrame] | None = None,
) -> dict[str, pd.DataFrame]:
    """The usable rows, by operator and "collectives". The files and the rows left out go into `provenance`."""
    tables = [read_aiconfigurator(path, provenance) for path in parquet_files(paths)]
    if len(devices := sorted({profile["device"] for profile in provenance.profiles})) > 1:
        raise InputError(f"These files are from {' and '.join(devices)}. Give those of one GPU.")
    tables += [("collectives", _collective_rows(*each)) for each in (collective_tables or {}).items()]
    measured = {}
    for part in _PARTS:
        if files := [rows for name, rows in tables if name == part]:
            rows = usable_rows(part, pd.concat(files, ignore_index=True), gpu, provenance)
            if len(rows):
                measured[part] = with_cached_reads(rows, gpu) if part == "decode" else rows
    if not measured:
        reasons = "".join(f" {name}: {count} rows." for name, count in provenance.unusable_rows.items())
        raise InputError(f"There is no usable row to fit.{reasons} Give profiles that were measured on {gpu.name}.")
    return measured


def _collective_rows(file: str, table: pd.DataFrame) -> pd.DataFrame:
    columns = ["kind", "gpus", "bytes", "time_s"]
    if missing := [column for column in columns if column not in table]:
        raise InputError(f"{file} has no column {missing[0]!r}. It needs {', '.join(columns)}.")
    unusable = {
        "a collective that packs do not model": ~table.kind.isin(COLLECTIVES),
        "nothing to send": ~((table.gpus > 1) & (table["bytes"] > 0)),
    }
    return table[columns].assign(file=file, reason=np.select(list(unusable.values()), list(unusable), ""))
