"""From measured rows to a pack."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.pack import (
    COLLECTIVES,
    OPERATORS,
    GemmShape,
    GpuPack,
    MlaShape,
    PackRecord,
    nearest_pack,
    spec_sheet,
)
from jaxsim.errors import InputError
from jaxsim.fit.pack.aiconfigurator import parquet_files, read_aiconfigurator
from jaxsim.fit.pack.collectives import fit_collective
from jaxsim.fit.pack.holdout import held_out_errors, summarise
from jaxsim.fit.pack.rows import ByRow, by_row, predicted_s
from jaxsim.fit.pack.train import fit_correction
from jaxsim.fit.pack.usable import usable_rows
from jaxsim.specs import Gpu

_PARTS = (*OPERATORS, "collectives")  # GEMM comes first, as MLA needs it.
_MLA_MODEL = "DeepSeek-R1"  # The profiled MLA blocks have its shape.


def fit_pack(
    paths: Iterable[str | Path],
    gpu: Gpu,
    base_pack: GpuPack | None = None,
    *,
    collective_tables: Mapping[str, pd.DataFrame] | None = None,
    hold_out: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> GpuPack:
    """Fit a pack to AIConfigurator's Parquet files, or folders of them, from one GPU.

    `collective_tables` are further measurements inside one HB domain, by the name of their file. Their columns are
    `kind` (one of `COLLECTIVES`), `gpus`, `bytes` (of the whole tensor) and `time_s`.

    What was not measured comes from `base_pack`, scaled to `gpu`; if one is needed and none is given, from the nearest
    built-in pack. `hold_out` fits again without some shapes, for `record.held_out`. `progress` gets each part's name.
    """
    provenance = Provenance([], {}, {}, [])
    measured = read_rows(paths, gpu, provenance, collective_tables)
    spec = spec_sheet(gpu)
    kinds = set(measured["collectives"].kind) if "collectives" in measured else set()
    if base_pack is None and {*OPERATORS, *COLLECTIVES} - {*measured, *kinds}:
        base_pack = nearest_pack(spec)
    record = PackRecord(provenance, {})
    pack = GpuPack(spec, {}, {}, record)
    if base_pack is not None:
        provenance.notes.append(f"What was not measured comes from the {base_pack.spec.name} pack.")
        pack = dataclasses.replace(base_pack, spec=spec, record=record)

    for part, rows in measured.items():
        progress(part)
        rows = with_projections(pack, part, rows)
        if hold_out and len(errors := held_out_errors(part, rows, functools.partial(fit_and_predict, pack, part))):
            record.held_out[part] = summarise(errors)
        pack = _laid_over(pack, part, rows)
    return pack


def read_rows(
    paths: Iterable[str | Path],
    gpu: Gpu,
    provenance: Provenance,
    collective_tables: Mapping[str, pd.DataFrame] | None = None,
) -> dict[str, pd.DataFrame]:
    """The usable rows, by operator and "collectives". The files and the rows left out go into `provenance`."""
    tables = [read_aiconfigurator(path, provenance) for path in parquet_files(paths)]
    tables += [("collectives", _collective_rows(*each)) for each in (collective_tables or {}).items()]
    measured = {}
    for part in _PARTS:
        if files := [rows for name, rows in tables if name == part]:
            rows = usable_rows(part, pd.concat(files, ignore_index=True), gpu, provenance)
            if len(rows):
                measured[part] = rows
    if not measured:
        reasons = "".join(f" {name}: {count} rows." for name, count in provenance.unusable_rows.items())
        raise InputError(f"There is no usable row to fit.{reasons} Give profiles that were measured on {gpu.name}.")
    return measured


def with_projections(pack: GpuPack, part: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that timed a whole MLA block get its outer GEMMs as `other_s`, which leaves the rest to be fitted."""
    if "with_projections" not in rows:
        return rows

    def projections_s(shape: MlaShape, first_size: np.ndarray, _: np.ndarray, third_size: np.ndarray) -> ByRow:
        tokens = first_size * third_size if part == "mla_prefill" else first_size
        sizes = [
            (1536 + shape.latent_size + shape.rope_size + 0 * shape.heads, 7168),
            (shape.heads * (shape.nope_size + shape.rope_size), 1536),
            (7168, shape.heads * shape.value_size),
        ]
        return sum(pack.gemm_s(GemmShape(n, k, shape.weight_precision), tokens) for n, k in sizes)

    return rows.assign(other_s=by_row(part, rows, projections_s) * rows.with_projections)


def fit_and_predict(pack: GpuPack, part: str, train: pd.DataFrame, test: pd.DataFrame) -> ByRow:
    """The times of `test`, from `train` alone."""
    alone = _laid_over(dataclasses.replace(pack, corrections={}, collectives={}), part, train)
    if part != "collectives":
        return predicted_s(alone, part, test)
    times_s = pd.Series(np.nan, test.index)
    for (kind, gpus), rows in test.groupby(["kind", "gpus"]):
        times_s[rows.index] = alone.collective_s(kind, rows["bytes"].to_numpy(), gpus)
    return times_s.to_numpy()


def _laid_over(pack: GpuPack, part: str, rows: pd.DataFrame) -> GpuPack:
    if part == "collectives":
        fitted = {str(kind): fit_collective(str(kind), each, pack.spec) for kind, each in rows.groupby("kind")}
        return dataclasses.replace(pack, collectives=pack.collectives | fitted)
    stack = fit_correction(part, rows, pack.spec), *pack.corrections.get(part, ())
    return dataclasses.replace(pack, corrections=pack.corrections | {part: stack})


def _collective_rows(file: str, table: pd.DataFrame) -> pd.DataFrame:
    columns = ["kind", "gpus", "bytes", "time_s"]
    if missing := [column for column in columns if column not in table]:
        raise InputError(f"{file} has no column {missing[0]!r}. It needs {', '.join(columns)}.")
    unusable = {
        "a collective that packs do not model": ~table.kind.isin(COLLECTIVES),
        "nothing to send": ~((table.gpus > 1) & (table["bytes"] > 0)),
    }
    return table[columns].assign(file=file, reason=np.select(list(unusable.values()), list(unusable), ""))
