"""CPU time per request and peak memory as a run grows: plain, under `vmap`, and with its gradient."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from timing import cpu_s

import jaxsim

SIZES = (10_000, 100_000, 1_000_000)
RATES = np.array([0.5, 0.7, 0.9, 1.0])


def repeated(trace: jaxsim.Workload, requests: int) -> jaxsim.Workload:
    """The trace over and over, end to end."""
    laps, row = np.divmod(np.arange(requests), len(trace))
    arrival_s = trace.arrival_s[row] + laps * trace.arrival_s.max()
    return jaxsim.make_workload(arrival_s, trace.prompt_tokens[row], trace.output_tokens[row])


def measure(trace: Path, mode: str, requests: int) -> tuple[float, float]:
    """Nanoseconds for each simulated request, and this process's peak memory in MB."""
    deployment = jaxsim.deploy("Meta-Llama-3.1-8B", "rtxpro6000", max_num_seqs=128, max_num_batched_tokens=2048)
    workload = repeated(jaxsim.read_trace(trace), requests)

    def mean_ttft_ms(kernels, rate):
        return jaxsim.simulate(deployment.replace(kernels=kernels), workload.at_rate(rate)).summary["mean_ttft_ms"]

    function, *arguments = {
        "simulate": (jaxsim.simulate, deployment, workload),
        "jit": (jax.jit(mean_ttft_ms), deployment.kernels, 1.0),
        "vmap": (jax.jit(jax.vmap(mean_ttft_ms, (None, 0))), deployment.kernels, RATES),
        "value_and_grad": (jax.jit(jax.value_and_grad(mean_ttft_ms, (0, 1))), deployment.kernels, 1.0),
    }[mode]
    simulated = requests * (len(RATES) if mode == "vmap" else 1)
    time_ns = 1e9 * cpu_s(function, *arguments, repeats=3 if requests > 100_000 else 9) / simulated
    return time_ns, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace = parser.parse_args().trace
    print("| Mode | " + " | ".join(f"{size:,} requests" for size in SIZES) + " |\n" + "| --- " * (len(SIZES) + 1) + "|")
    # A process each, so that one's peak memory is not another's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for mode in ("simulate", "jit", "vmap", "value_and_grad"):
            cells = (pool.submit(measure, trace, mode, size).result() for size in SIZES)
            print(f"| `{mode}` | " + " | ".join(f"{ns:,.0f} ns, {mb:,.0f} MB" for ns, mb in cells) + " |", flush=True)


if __name__ == "__main__":
    main()
