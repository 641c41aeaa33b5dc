"""How fast `jaxsim sweep` is as a whole command, and how it gains from a second core, as a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SERVING = """
model = "Qwen3-8B"
goodput = ["ttft:500", "tpot:50"]
num-prompts = 2000
gpu = ["a100", "h100", "h200", "b200"]
tensor-parallel-size = [1, 2, 4, 8]
max-num-seqs = [64, 128, 256, 512]
max-num-batched-tokens = [1024, 2048, 4096, 8192]
"""
_JOB = """
model = "GPT-1T"
gpu = "h100"
gpus = 32768
global-batch-size = 4096
context-parallel-size = 1
interleave = 1
zero-stage = 1
recompute = "full"
sequence-parallel = true
micro-batch-size = 1
hb-domain-size = [8, 16, 64, 128, 256]
tensor-parallel-size = [8, 16]
pipeline-parallel-size = [16, 32, 64, 128]
fabric = ["rail-only", "rail-optimized"]
oversubscription = [1, 1.5, 2, 3, 4]
hb-bandwidth = { min = "100GB/s", max = "1800GB/s", log = true, points = 50 }
nic-bandwidth = { min = "100Gb/s", max = "1600Gb/s", log = true, points = 50 }
"""
# With TP first in the HB domain, and DP in the rest of it.
TRAINING = "tp-hb = 8\npp-hb = 1" + _JOB
_WARM = """
import sys, time, jaxsim
study = jaxsim.read_study(sys.argv[1])
jaxsim.sweep(study)
start_s = time.perf_counter()
print(len(jaxsim.sweep(study)) / (time.perf_counter() - start_s))
"""


class Finished(NamedTuple):
    printed: str
    wall_s: float
    cpu_s: float
    peak_gb: float


def run(folder: Path, *arguments: str, cores: int | None = None, **settings: str) -> Finished:
    """Run Python on that many `cores`, with `settings` in its environment."""
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "--cpu-list", allowed, sys.executable, *arguments]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")} | settings
    start_s = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return Finished(printed, time.perf_counter() - start_s, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9)


def designs_per_s(folder: Path, study: str, cores: int | None = None, **settings: str) -> float:
    """The speed of `jaxsim.sweep`, the second time in a process."""
    (folder / "study.toml").write_text(study)
    return float(run(folder, "-c", _WARM, "study.toml", cores=cores, **settings).printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the Azure conversation trace")
    trace = f"trace = {json.dumps(str(parser.parse_args().trace.resolve()))}"
    serving = trace + SERVING + "rate-scale = [1, 2, 4, 8]"
    studies = {"Serving": serving, "Training, layouts given": TRAINING, "Training, placement searched": _JOB}
    print("| Study, on two cores | Designs | Valid | Cold, s | Cached, s | Cached, CPU-s | Peak GB |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), ["-m", "jaxsim", "sweep", "study.toml", "-o", "out.parquet", "--json"]
        for label, study in studies.items():
            (folder / "study.toml").write_text(study)
            cold, cached = (run(folder, *command, cores=2) for _ in range(2))
            counts = "{designs:,} | {valid:,}".format(**json.loads(cached.printed))
            figures = f"{cold.wall_s:.1f} | {cached.wall_s:.1f} | {cached.cpu_s:.1f} | {cached.peak_gb:.2f}"
            print(f"| {label} | {counts} | {figures} |", flush=True)
        print("\nTargets: 10 s cached for the first two, and 2 GB for training.")
        one, two = (designs_per_s(folder, serving, cores) for cores in (1, 2))
        print(f"Serving, warm: {one:,.0f} designs a second on one core, {two:,.0f} on two: {two / one:.2f} times.")
        (folder / "study.toml").write_text(trace + SERVING + "rate-scale = { min = 1, max = 8, points = 32 }")
        one, two = (run(folder, *command, cores=cores).wall_s for cores in (1, 2))
        print(f"8,192 designs as a command: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f} times.")
        print("Target: 1.7 times.")


if __name__ == "__main__":
    main()
