"""Recognising profile files, and reading any mix of them."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.fit import frontier
from jaxsim.fit.devices import choose_gpu
from jaxsim.fit.llmservingsim import is_llmservingsim, read_llmservingsim, read_manifests
from jaxsim.fit.measurements import SIZES, Family, Measurements, Profile, Reading
from jaxsim.fit.nccl_tests import is_nccl_tests, read_nccl_tests
from jaxsim.fit.network import usable_collectives
from jaxsim.fit.pack.aiconfigurator import read_aiconfigurator
from jaxsim.fit.peak import Peak
from jaxsim.fit.table import leave_out, read_csv
from jaxsim.specs import Gpu, ModelShape, load_model

Paths = str | Path | Sequence[str | Path]

_FORMATS = (
    "LLMServingSim's profiles, Frontier's or Vidur's CSV files, AIConfigurator's Parquet files or nccl-tests logs"
)
_LOG_SUFFIXES = (".txt", ".log", ".out")


def read_profile(
    paths: Paths,
    model: ModelShape | str | Path | None = None,
    gpu: Gpu | str | Path | None = None,
    *,
    use_skew: bool | None = None,
) -> Profile:
    """Read files, or folders of them, from one GPU. `model` and `gpu` are needed where the files do not name them.

    `use_skew` says whether to read LLMServingSim's batches of unequal contexts; by default its manifest decides.
    """
    provenance = Provenance(profiles=[], sha256={}, unusable_rows={}, notes=[])
    files = _by_format(paths, provenance)
    manifests = read_manifests(files["llmservingsim"])
    logs = [read_nccl_tests(path, provenance) for path in files["nccl-tests"]]
    tables = [frontier.open_frontier(path, provenance) for path in files["frontier"]]

    devices = {meta["hardware"]: folder for folder, meta in manifests.items()}
    devices |= {device: table.path for table, names in logs for device in sorted(names)}
    devices |= {_parquet_device(path): path for path in files["aiconfigurator"]}
    chosen = choose_gpu(gpu, devices, unnamed=[] if devices else files["frontier"])
    provenance.profiles.extend({"name": table.name, "gpu": ", ".join(sorted(names))} for table, names in logs)
    provenance.profiles.extend({"name": table.name} for table in tables)

    timed = [table for table, _ in logs] + [frontier.read_collective(t) for t in tables if frontier.is_collective(t)]
    collectives = {table.name: usable_collectives(table, chosen) for table in timed}
    operators = [table for table in tables if not frontier.is_collective(table)]
    if not (manifests or operators):
        return Profile(None, chosen, provenance, {}, collectives, files["aiconfigurator"])

    peak = Peak(frontier.profiled_model(_choose_model(model, manifests, files["frontier"]), operators), chosen)
    readings = read_llmservingsim(files["llmservingsim"], peak, provenance, use_skew)
    readings += [reading for table in operators for reading in frontier.read_operators(table, peak)]
    return Profile(
        peak.model, chosen, provenance, _by_degree(readings, provenance), collectives, files["aiconfigurator"]
    )


def _by_format(paths: Paths, provenance: Provenance) -> dict[str, list[Path]]:
    given = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    if not given:
        raise InputError(f"Give at least one file or folder of {_FORMATS}.")
    files: dict[str, dict[Path, Path]] = defaultdict(dict)  # By resolved path, so that none is read twice.
    for path in given:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a file or folder of {_FORMATS}.")
        found = _in_folder(path, provenance) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no profile. Give {_FORMATS}.")
        for file in found:
            files[_format(file)][file.resolve()] = file
    return defaultdict(list, {name: [found[key] for key in sorted(found)] for name, found in files.items()})


def _in_folder(folder: Path, provenance: Provenance) -> list[Path]:
    """Every table must be read or refused, or the pack would quietly stand in for it. Other text may be anything."""
    found = []
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path.suffix.lower() in (".csv", ".parquet") or (
            path.suffix.lower() in _LOG_SUFFIXES and is_nccl_tests(path)
        ):
            found.append(path)
        elif path.suffix.lower() not in (".md", ".yaml", ".json", ".toml"):
            provenance.notes.append(f"{path.relative_to(folder).as_posix()} is in no known format, and was not read.")
    return found


def _format(path: Path) -> str:
    if path.suffix.lower() == ".parquet":
        return "aiconfigurator"
    if is_llmservingsim(path):
        return "llmservingsim"
    if path.suffix.lower() != ".csv":
        if is_nccl_tests(path):
            return "nccl-tests"
        raise InputError(
            f"{path} is no .csv or .parquet file, and lacks nccl-tests' '# nThread' line. Give {_FORMATS}."
        )
    columns = list(read_csv(path, nrows=0).columns)
    if frontier.is_frontier(columns):
        return "frontier"
    if "time_us" in columns:
        raise InputError(f"{path} looks like LLMServingSim's. Keep its own name, in a folder tpN beside meta.yaml.")
    raise InputError(
        f"{path} is not a known profile: its header starts {','.join(columns)[:50]!r}. "
        "It must name columns such as time_stats.attn_prefill.median."
    )


def _parquet_device(path: Path) -> str:
    scratch = Provenance([], {}, {}, [])
    read_aiconfigurator(path, scratch)
    return scratch.profiles[0]["device"]


def _choose_model(
    given: ModelShape | str | Path | None, manifests: dict[Path, dict[str, Any]], unnamed: list[Path]
) -> ModelShape:
    names = {meta["model"]: folder for folder, meta in manifests.items()}
    if len(names) > 1:
        found = " and ".join(f"{folder} is of {name}" for name, folder in names.items())
        raise InputError(f"{found}. A cost file holds one model; fit them separately.")
    if given is None and not names:
        raise InputError(f"{unnamed[0]} does not say which model it is of. Give --model a name or a config.json.")
    model = given if isinstance(given, ModelShape) else load_model(given or next(iter(names)))
    if model.kv_lora_rank:
        raise InputError(f"{model.name} has MLA, whose per-model profiles are not read. Simulate it with --gpu.")
    return dataclasses.replace(model, kv_precision="bf16")  # No profiler here times another.


def _by_degree(readings: list[Reading], provenance: Provenance) -> dict[int, Measurements]:
    parts: dict[tuple[int, Family], list[pd.DataFrame]] = defaultdict(list)
    for family, rows in readings:
        for degree in rows.degree.unique():
            parts[int(degree), family].append(rows[rows.degree == degree])
    by_degree: dict[int, Measurements] = {}
    for (degree, family), tables in sorted(parts.items()):
        sizes = list(SIZES[family])
        rows = pd.concat([table[[*sizes, "time_s", "with_launch", "file"]] for table in tables], ignore_index=True)
        if rows.with_launch.any():
            superseded = rows.with_launch & ~rows.groupby(sizes).with_launch.transform("all")
            leave_out(rows[superseded], "the same sizes were also timed without the launch", provenance)
            rows = rows[~superseded]
        by_degree.setdefault(degree, {})[family] = rows
    return by_degree
