"""Telling the kinds of measurement apart, and reading each."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxsim.errors import InputError
from jaxsim.files import opened, read_json_objects, starts_as_json
from jaxsim.fit.points import is_points_table, read_points
from jaxsim.fit.table import read_csv
from jaxsim.fit.training_table import is_training_table, read_training_table
from jaxsim.fit.validation.bench_result import bench_run, is_bench_result
from jaxsim.fit.validation.run import Run
from jaxsim.fit.validation.run_folder import FILES, read_run_folder

_KINDS = "a run folder, a result of `vllm bench serve`, or a table of benchmarks or of training runs"


class Measured(NamedTuple):
    runs: list[Run]
    points: list[pd.DataFrame]
    training: list[pd.DataFrame]


Sources = str | Path | Run | Iterable[str | Path | Run] | Measured


def read_measured(sources: Sources, range_ratio: float = 0.0) -> Measured:
    """A folder that is not a run stands for the runs under it, and the .json results directly in it."""
    if isinstance(sources, Measured):
        return sources
    given = [sources] if isinstance(sources, str | Path | Run) else list(sources)
    if not given:
        raise InputError(f"Give something that was measured: {_KINDS}.")
    measured = Measured([each for each in given if isinstance(each, Run)], [], [])
    paths = [path for each in given if not isinstance(each, Run) for path in _expanded(Path(each))]
    for path, name in zip(paths, _names(paths), strict=True):
        if path.is_dir():
            measured.runs.append(read_run_folder(path, name))
        elif results := _bench_results(path):
            for number, (line, result) in enumerate(results, 1):
                named, source = (name, str(path)) if len(results) == 1 else (f"{name}:{number}", f"{path}, line {line}")
                measured.runs.append(bench_run(result, named, source, range_ratio))
        elif is_training_table(columns := read_csv(path, dtype=str, nrows=0).columns):
            measured.training.append(read_training_table(path))
        elif is_points_table(columns):
            measured.points.append(read_points(path))
        else:
            raise InputError(
                f"{path} is not {_KINDS}. A table of benchmarks has a column max_concurrency, and one of training "
                "runs a column global_batch."
            )
    return measured


def files_of(sources: Iterable[Path]) -> list[Path]:
    """Those that reading `sources` opens."""
    paths = [path for each in sources for path in _expanded(each)]
    return [file for path in paths for file in ([path / name for name in FILES] if path.is_dir() else [path])]


def _expanded(path: Path) -> Iterator[Path]:
    if path.name in FILES and path.is_file() and (path.parent / FILES[0]).is_file():
        yield path.parent
    elif not path.is_dir() or any((path / name).exists() for name in FILES):
        yield path
    else:
        results = [file for file in path.glob("*.json") if b'"completed"' in _opening(file, 2**16)]
        if not (found := sorted([*(meta.parent for meta in path.rglob(FILES[0])), *results])):
            raise InputError(f"{path} holds no run. A run folder has {', '.join(FILES)}.")
        yield from found


def _names(paths: list[Path]) -> list[str]:
    """Each path below the folder that they share."""
    seen: dict[Path, Path] = {}
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, and would count as two trials. Give it once.")
        seen[path.resolve()] = path
    whole = [Path(os.path.normpath(path.absolute())) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole]) if whole else ""
    return [path.relative_to(shared).as_posix() for path in whole]


def _opening(path: Path, size: int) -> bytes:
    with opened(path, _KINDS) as stream:
        return stream.read(size)


def _bench_results(path: Path) -> list[tuple[int, dict]]:
    if not starts_as_json(_opening(path, 1024)):
        return []
    objects = read_json_objects(path, _KINDS)
    return objects if is_bench_result(objects[0][1]) else []
