"""From measured rows to a pack."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.median_pack import MedianPack
from jaxsim.costs.pack import (
    COLLECTIVES,
    OPERATORS,
    GpuPack,
    PackRecord,
    nearest_pack,
    spec_sheet,
)
from jaxsim.fit.pack.collectives import fit_collective
from jaxsim.fit.pack.holdout import held_out_errors, summarise
from jaxsim.fit.pack.projections import with_projections
from jaxsim.fit.pack.read import read_rows
from jaxsim.fit.pack.rows import ByRow, predicted_s
from jaxsim.fit.pack.train import fit_correction
from jaxsim.specs import Gpu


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
        base = "median of the built-in packs" if isinstance(base_pack, MedianPack) else f"{base_pack.spec.name} pack"
        provenance.notes.append(f"What was not measured comes from the {base}.")
        spec = dataclasses.replace(spec, family=spec.family or base_pack.spec.family)
        pack = dataclasses.replace(base_pack, spec=spec, record=record)

    for part, rows in measured.items():
        progress(part)
        rows = with_projections(pack, part, rows)
        if hold_out and len(errors := held_out_errors(part, rows, functools.partial(fit_and_predict, pack, part))):
            record.held_out[part] = summarise(errors)
        pack = laid_over(pack, part, rows)
    return pack


def fit_and_predict(pack: GpuPack, part: str, train: pd.DataFrame, test: pd.DataFrame) -> ByRow:
    """The times of `test`, from `train` alone."""
    alone = laid_over(dataclasses.replace(pack, corrections={}, collectives={}), part, train)
    if part != "collectives":
        return predicted_s(alone, part, test)
    times_s = pd.Series(np.nan, test.index)
    for _, rows in test.groupby(["kind", "gpus"]):
        times_s[rows.index] = alone.collective_s(rows.kind.iloc[0], rows["bytes"].to_numpy(), rows.gpus.iloc[0])
    return times_s.to_numpy()


def laid_over(pack: GpuPack, part: str, rows: pd.DataFrame) -> GpuPack:
    """`pack`, with one part fitted to `rows`."""
    if part == "collectives":
        fitted = {str(kind): fit_collective(str(kind), each, pack.spec) for kind, each in rows.groupby("kind")}
        return dataclasses.replace(pack, collectives=pack.collectives | fitted)
    stack = fit_correction(part, rows, pack.spec), *pack.corrections.get(part, ())
    return dataclasses.replace(pack, corrections=pack.corrections | {part: stack})
