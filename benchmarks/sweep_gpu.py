"""Warm sweeps on this machine's GPUs beside its CPU cores, as a Markdown table. `make gpu` runs it."""

import os
import tempfile
from pathlib import Path

from sweep_speed import SERVING, TRAINING, designs_per_s

_LOAD = "input-len = 1024\noutput-len = 256\nrange-ratio = 0.8\nrequest-rate = 5\n"
STUDIES = {
    **{
        f"Serving, {256 * rates:,} designs": SERVING + _LOAD + f"rate-scale = {{ min = 1, max = 8, points = {rates} }}"
        for rates in (4, 64)
    },
    "Training, 1,000,000 designs": TRAINING,
}


def main() -> None:
    print(f"| Designs a second | GPUs | {len(os.sched_getaffinity(0))} cores | Ratio |")
    print("| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for label, study in STUDIES.items():
            gpu, cpu = (designs_per_s(Path(folder), study, JAX_PLATFORMS=each) for each in ("cuda", "cpu"))
            print(f"| {label} | {gpu:,.0f} | {cpu:,.0f} | {gpu / cpu:.2f} |", flush=True)


if __name__ == "__main__":
    main()
