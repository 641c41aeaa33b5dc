"""Seconds and peak memory of every command and its Python function, cold and warm, at three sizes. For Linux.

Each job has one core to itself. A command is timed whole, with an empty cache and then with that cache filled. A
function is timed on its first call in a new process, imports included and with no cache, and on its second.
"""

import argparse
import itertools
import os
import pty
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from command_jobs import JOBS, ON_MEASUREMENTS, SIZES, Inputs

JAXSIM = [sys.executable, "-m", "jaxsim"]
HEADINGS = (
    "Job | Size | Command, cold | Cached | Python, first call | Second | Peak MB, cold | Cached | Longest silence"
)


class Run(NamedTuple):
    """What one process took, and the end of what it printed."""

    time_s: float
    peak_mb: float
    silence_s: float  # The longest wait for anything to appear on its terminal.
    printed: str


def run(command: list, core: int, cache: Path | None, by_cpu: bool) -> Run:
    """Run a command on one core and on a terminal of its own, with `cache` as JAX's compilation cache."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["TERM"] = "xterm"
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    screen, terminal = pty.openpty()
    moments_s, printed = [time.perf_counter()], b""
    pinned = ["taskset", "--cpu-list", str(core), *map(str, command)]
    process = subprocess.Popen(pinned, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as stream:
        try:
            while chunk := stream.read(2**16):
                moments_s.append(time.perf_counter())
                printed = (printed + chunk)[-4000:]
        except OSError:  # How Linux tells that the other end has closed.
            pass
    _, status, usage = os.wait4(process.pid, 0)
    moments_s.append(time.perf_counter())
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{' '.join(pinned)} failed:\n{printed.decode(errors='replace')}")
    time_s = usage.ru_utime + usage.ru_stime if by_cpu else moments_s[-1] - moments_s[0]
    silence_s = max(after - before for before, after in itertools.pairwise(moments_s))
    return Run(time_s, usage.ru_maxrss * 1024 / 1e6, silence_s, printed.decode(errors="replace"))


def time_calls(name: str, inputs: Inputs, by_cpu: bool) -> None:
    """Print the seconds that a job's Python function takes on its first call and on its second."""
    clock, job = time.process_time if by_cpu else time.perf_counter, JOBS[name](inputs)
    for _ in range(2):
        start_s = clock()
        result = job.call()
        sys.modules["jax"].block_until_ready(result)
        print(clock() - start_s)


def row(name: str, size: str, data: Path, cores: queue.Queue, by_cpu: bool) -> str:
    """Time one job at one size on the next free core, as a row of a Markdown table."""
    core = cores.get()
    try:
        with tempfile.TemporaryDirectory() as folder:
            job = JOBS[name](Inputs(SIZES.index(size), Path(folder), data))
            cold, cached = (run([*JAXSIM, *job.arguments], core, Path(folder, "cache"), by_cpu) for _ in range(2))
            again = [sys.executable, __file__, "--data", data, "--jobs", name, "--sizes", size, "--call-in", folder]
            if by_cpu:
                again.append("--cpu")
            first_s, second_s = map(float, run(again, core, None, by_cpu).printed.split()[-2:])
    finally:
        cores.put(core)
    times = f"{cold.time_s:.1f} | {cached.time_s:.1f} | {first_s:.1f} | {second_s:.3f}"
    silence_s = max(cold.silence_s, cached.silence_s)
    return f"| {name} | {job.what} | {times} | {cold.peak_mb:,.0f} | {cached.peak_mb:,.0f} | {silence_s:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", type=Path, help="the public measurements; without them, the jobs on them are left out"
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--cores", type=int, default=2, help="how many jobs run at once")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, on a busy machine")
    parser.add_argument("--call-in", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.call_in:
        return time_calls(given.jobs[0], Inputs(SIZES.index(given.sizes[0]), given.call_in, given.data), given.cpu)

    cores = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[: given.cores]:
        cores.put(core)
    for words in ["--help"], ["simulate", "--help"]:
        time_s = statistics.median(run([*JAXSIM, *words], cores.queue[0], None, given.cpu).time_s for _ in range(5))
        print(f"`jaxsim {' '.join(words)}`: {time_s:.2f} s")
    names = [name for name in given.jobs if given.data or JOBS[name] not in ON_MEASUREMENTS]
    print(f"\n| {HEADINGS} |\n" + "| --- " * (HEADINGS.count("|") + 1) + "|")
    with ThreadPoolExecutor(cores.qsize()) as pool:
        rows = [pool.submit(row, name, size, given.data, cores, given.cpu) for name in names for size in given.sizes]
        for each in rows:
            print(each.exception() or each.result(), flush=True)
    sys.exit(any(each.exception() for each in rows))


if __name__ == "__main__":
    main()
