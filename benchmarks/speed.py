"""Requests per CPU-second beside AISimulate, on the same traces, model, GPU and settings, as a Markdown table."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from aisimulate_peer import run_aisimulate
from timing import cpu_s

import jaxsim

MODEL, GPU, BUDGET = "Meta-Llama-3.1-8B", "h100", 2048
WORK = {
    "Azure conversation, 128 sequences": ("AzureLLMInferenceTrace_conv.csv", 128, False),
    "Azure conversation, 1,024 sequences": ("AzureLLMInferenceTrace_conv.csv", 1024, False),
    "Mooncake conversation, prefix caching": ("mooncake_conversation_first8000.jsonl", 128, True),
}


def command_s(flags: list[str]) -> tuple[float, float]:
    """Wall time of the whole command on one core, as the peer has: cold, then the best of three once cached."""
    core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    command, times_s = [*core, sys.executable, "-m", "jaxsim", "simulate", *flags, "--json"], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start_s = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, env=os.environ | {"XDG_CACHE_HOME": cache})
            times_s.append(time.perf_counter() - start_s)
    return times_s[0], min(times_s[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the traces")
    parser.add_argument("aisimulate", type=Path, help="its executable, in an environment of its own")
    arguments = parser.parse_args()
    print(f"Python {platform.python_version()}, JAX {jax.__version__}\n")
    print("| Work | jaxsim | AISimulate | Ratio | Command, s: cold, cached, AISimulate | Mean TPOT, ms: ours, theirs |")
    print("| --- " * 6 + "|")
    for label, (name, seqs, caching) in WORK.items():
        trace = arguments.traces / name
        peer = run_aisimulate(arguments.aisimulate, trace, seqs, BUDGET, caching, repeats=2)
        limits = {
            "max_num_seqs": seqs,
            "max_num_batched_tokens": BUDGET,
            "num_gpu_blocks_override": peer.num_gpu_blocks,
        }
        deployment = jaxsim.deploy(MODEL, GPU, enable_prefix_caching=caching, **limits)
        workload = jaxsim.read_trace(trace)
        summary = jaxsim.simulate(deployment, workload).summary
        if summary["completed"] != peer.completed:
            raise RuntimeError(
                f"{label}: {summary['completed']} requests completed here, {peer.completed} in the peer."
            )
        rate = peer.completed / cpu_s(jaxsim.simulate, deployment, workload)
        flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in limits.items()]
        flags += [
            f"--model={MODEL}",
            f"--gpu={GPU}",
            f"--trace={trace}",
            "--enable-prefix-caching" if caching else "--no-enable-prefix-caching",
        ]
        cold_s, cached_s = command_s(flags)
        print(
            f"| {label} | {rate:,.0f} | {peer.requests_per_cpu_s:,.0f} | {rate / peer.requests_per_cpu_s:.0f} "
            f"| {cold_s:.1f}, {cached_s:.1f}, {peer.wall_s:.1f} "
            f"| {summary['mean_tpot_ms']:.1f}, {peer.mean_tpot_ms:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
