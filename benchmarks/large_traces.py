"""Reading a large trace beside Arrow's own readers, and the whole command's time and peak memory."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet
from pyarrow import json as arrow_json

import jaxsim

ARROW_READERS = {
    "azure.csv": csv.read_csv,
    "shuffled.parquet": parquet.read_table,
    "mooncake.jsonl": arrow_json.read_json,
}
ENGINE = ["--model", "Meta-Llama-3.1-8B", "--gpu", "h200"]
ROWS_AT_ONCE = 100_000


def write_traces(folder: Path, requests: int) -> None:
    """Write the same requests, ten a second, in each format.

    In Mooncake's, with blocks of 512 tokens, all share a first block, and groups of four share the next four.
    """
    rng = np.random.default_rng(0)
    time_s = np.cumsum(rng.exponential(0.1, requests))
    prompts, outputs = rng.integers(1, 4096, requests), rng.integers(1, 400, requests)
    dates = np.datetime64("2024-05-10", "us") + (time_s * 1e6).astype("timedelta64[us]")
    table = pa.table({"TIMESTAMP": dates, "ContextTokens": prompts, "GeneratedTokens": outputs})
    csv.write_csv(table, folder / "azure.csv")
    parquet.write_table(table.take(rng.permutation(requests)), folder / "shuffled.parquet")
    with (folder / "mooncake.jsonl").open("w") as file:
        for first in range(0, requests, ROWS_AT_ONCE):
            rows = np.arange(first, min(first + ROWS_AT_ONCE, requests))
            counts = -(-prompts[rows] // 512)
            place = np.arange(8)
            is_shared = (place < 5) & (place < counts[:, None] - 1)  # A last block is partly filled, and its own.
            ids = np.where(is_shared, rows[:, None] // 4 * (place > 0) * 16, rows[:, None] * 16 + 8) + place
            lists = pa.ListArray.from_arrays(np.append(0, np.cumsum(counts)), ids[place < counts[:, None]].astype(str))
            cells = [pa.array(column[rows].astype(int)).cast("string") for column in (time_s * 1e3, prompts, outputs)]
            lines = pc.binary_join_element_wise(
                *('{"timestamp": ', cells[0], ', "input_length": ', cells[1], ', "output_length": ', cells[2]),
                *(', "hash_ids": [', pc.binary_join(lists, ", "), "]}\n", ""),
            )
            file.writelines(lines.to_pylist())


def cpu_s(read, path: Path) -> float:
    """The CPU time of reading a file."""
    start = time.process_time()
    read(path)
    return time.process_time() - start


def command(*arguments) -> str:
    """Run jaxsim in a new process, and give its CPU time and peak memory as a table's cell."""
    with subprocess.Popen([sys.executable, "-m", "jaxsim", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        summary = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert summary["completed"] and not summary["failed"]
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000_000)
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A child's peak memory starts from its parent's, so the commands run before this process has grown.
        writer = multiprocessing.get_context("spawn").Process(target=write_traces, args=(folder, requests))
        writer.start()
        writer.join()
        simulate = ["simulate", *ENGINE, "--json", "--requests-out", folder / "requests.csv", "--trace"]
        commands = {file: command(*simulate, folder / file) for file in ARROW_READERS}
        cluster = command(*simulate, folder / "shuffled.parquet", "--replicas", 4)
        print("| File | Size | `read_trace` | Arrow's reader | `simulate --requests-out` |\n" + "| --- " * 5 + "|")
        for file, arrow_read in ARROW_READERS.items():
            ours_s, arrow_s = (cpu_s(read, folder / file) for read in (jaxsim.read_trace, arrow_read))
            size = f"{(folder / file).stat().st_size / 1e6:,.0f} MB"
            print(f"| `{file}` | {size} | {ours_s:.1f} s | {arrow_s:.1f} s | {commands[file]} |", flush=True)
        print(f"| `shuffled.parquet`, `--replicas 4` | | | | {cluster} |")


if __name__ == "__main__":
    main()
