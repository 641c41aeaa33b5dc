"""Reading the output of NVIDIA's nccl-tests, one run or several in a file."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.files import read_bytes
from jaxsim.fit.table import S_PER_US, Table

_START = "# nThread"  # Every version starts a run with this.

_NAME = re.compile(r"#\s*Collective test starting:\s*(\w+?)(?:_perf)?\b")
_RANK = re.compile(r"#\s*Rank\s+\d+\s+(?:Group\s+(\d+)\s)?.*\bon\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*\S)")
_ROW = re.compile(r"\s*\d+\s+\d+\s+[a-z]\w*\s")  # Size, count and type.
_HEADINGS = re.compile(r"#\s*size\s+count\s")
_TIMED_CELLS = 8  # Time, algbw, busbw and errors: out of place, then in place.
_OURS = {"alltoall": "all_to_all", "sendrecv": "send_recv"}


@dataclass
class _Run:
    line: int
    collective: str | None
    has_root: bool = False
    # Of each rank, by group. With NCCL_TESTS_SPLIT there are several, and each runs the collective by itself.
    hosts: dict[str | None, list[str]] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)
    rows: dict[int, list[str]] = field(default_factory=dict)  # By line.


def is_nccl_tests(path: Path) -> bool:
    return bool(_runs(path))


def read_nccl_tests(path: Path, provenance: Provenance) -> tuple[Table, set[str]]:
    """The out-of-place times, as `Profile.collectives` holds them, and the names of the devices."""
    runs = [run for run in _runs(path) if run.rows]
    if not runs:
        raise InputError(
            f"{path} has no rows of times. Give the log of a test that ran, with no label before each line."
        )
    table = Table(path, pd.concat([_rows(run, path) for run in runs]), provenance)
    table.drop(table.rows.time.isna(), "the line is cut short")
    table.parse(sizes=["size"], numbers=["time"])
    table.drop_untimed("time")
    table.rows = table.rows.assign(bytes=table.rows["size"], time_s=table.rows.time * S_PER_US)
    return table, set().union(*(run.devices for run in runs))


def _runs(path: Path) -> list[_Run]:
    runs, name = [], None
    text = read_bytes(path, "a profile").decode("utf-8-sig", errors="replace")  # Any file in a folder comes here.
    for number, line in enumerate(text.splitlines(), start=1):
        if named := _NAME.search(line):
            name = named[1]
        elif _START in line:
            runs.append(_Run(number, name))
            name = None
        elif runs and (rank := _RANK.search(line)):
            runs[-1].hosts.setdefault(rank[1], []).append(rank[2])
            runs[-1].devices.add(rank[3])
        elif runs and _HEADINGS.search(line):
            runs[-1].has_root = "root" in line
            if "cputime" in line:
                raise InputError(f"{path}, line {number}: these are the CPU's times. Run the test without -C.")
        elif runs and _ROW.match(line):
            runs[-1].rows[number] = line.split()
    return runs


def _rows(run: _Run, path: Path) -> pd.DataFrame:
    if not run.hosts:
        raise InputError(f"{path}, line {run.line}: no '# Rank' lines follow to count the GPUs. Give the whole log.")
    (gpus, nodes), *others = {(len(hosts), len(set(hosts))) for hosts in run.hosts.values()}
    if others:
        raise InputError(
            f"{path}, line {run.line}: its groups differ in their numbers of GPUs or hosts, and the times are their "
            "mean. Split the ranks evenly, or not at all."
        )
    cells = {}
    for line, words in run.rows.items():
        # Versions differ in the labels before the times, and may leave the reduction blank under its heading.
        times = words[3:]
        if times and times[0].isalpha():
            del times[0]
        if run.has_root:
            del times[:1]
        cells[line] = [words[0], *(times[:3] if len(times) >= _TIMED_CELLS else [None] * 3)]
    rows = pd.DataFrame.from_dict(cells, orient="index", columns=["size", "time", "algbw", "busbw"])
    collective = run.collective or _infer_collective(rows, gpus, run, path)
    return rows.assign(kind=_OURS.get(collective, collective), gpus=gpus, nodes=nodes)


def _infer_collective(rows: pd.DataFrame, gpus: int, run: _Run, path: Path) -> str:
    """Older logs do not name it. The ratio of busbw to algbw narrows it down, and the file's name decides."""
    share = (gpus - 1) / gpus
    factors = {
        "all_reduce": 2 * share,
        **dict.fromkeys(["reduce_scatter", "all_gather", "alltoall"], share),
        **dict.fromkeys(["sendrecv", "broadcast", "reduce"], 1),
    }
    algbw, busbw = (pd.to_numeric(rows[name], errors="coerce").max() for name in ("algbw", "busbw"))
    # Both are printed to two decimals.
    possible = [name for name, factor in factors.items() if abs(factor * algbw - busbw) <= 0.02]
    spelled = re.sub("[^a-z]", "", path.name.lower())
    named = [name for name in possible if name.replace("_", "") in spelled]
    if len(possible) != 1 and not named:
        raise InputError(
            f"{path}, line {run.line}: the log does not say which collective it timed. "
            f"Put one of {', '.join(possible or factors)} in the file's name."
        )
    return (named or possible)[0]
