"""Clusters: requests per CPU-second beside AISimulate, and how a request's cost grows with the replicas."""

import argparse
from pathlib import Path

from aisimulate_peer import run_aisimulate
from timing import cpu_s

import jaxsim

SEQUENCES, BUDGET, BLOCKS = 128, 2048, 25_000
SETTINGS = {"max_num_seqs": SEQUENCES, "max_num_batched_tokens": BUDGET, "enable_prefix_caching": False}


def llama(**settings) -> jaxsim.Deployment:
    return jaxsim.deploy("Meta-Llama-3.1-8B", "h100", num_gpu_blocks_override=BLOCKS, **SETTINGS | settings)


def beside_peer(trace: Path, aisimulate: Path) -> None:
    workload = jaxsim.read_trace(trace).at_rate(8)
    print(
        "| Requests per CPU-second | jaxsim | AISimulate | Ratio | Mean TPOT, ms: ours, theirs |\n" + "| --- " * 5 + "|"
    )
    for label, replicas in {"8 replicas": (8,), "4 prefill and 4 decode": (4, 4)}.items():
        pools = [llama(replicas=size) for size in replicas]
        deployment = jaxsim.disaggregate(*pools) if len(pools) > 1 else pools[0]
        peer = run_aisimulate(aisimulate, trace, SEQUENCES, BUDGET, False, BLOCKS, 2, replicas, rate_scale=8)
        summary = jaxsim.simulate(deployment, workload).summary
        if summary["completed"] != peer.completed:
            raise RuntimeError(f"{label}: {summary['completed']} requests completed here, {peer.completed} there.")
        rate = peer.completed / cpu_s(jaxsim.simulate, deployment, workload)
        print(
            f"| {label} | {rate:,.0f} | {peer.requests_per_cpu_s:,.0f} | {rate / peer.requests_per_cpu_s:.0f} "
            f"| {summary['mean_tpot_ms']:.1f}, {peer.mean_tpot_ms:.1f} |",
            flush=True,
        )


def by_size(azure: jaxsim.Workload, mooncake: jaxsim.Workload) -> None:
    def experts(ranks: int) -> jaxsim.Deployment:
        return jaxsim.deploy("Qwen3-235B-A22B-FP8", "h200", data_parallel_size=ranks, enable_expert_parallel=True)

    cases = {
        "Round robin": (lambda size: llama(replicas=size, router="round-robin"), azure, 256),
        "Load": (lambda size: llama(replicas=size), azure, 256),
        "Prefix-aware, Mooncake": (
            lambda size: llama(replicas=size, router="prefix-aware", enable_prefix_caching=True),
            mooncake.at_rate(0.25),
            256,
        ),
        "Expert-parallel ranks": (experts, azure.at_rate(0.1), 64),
    }
    print("\n| Microseconds a request | At 8 | At | | Ratio |\n" + "| --- " * 5 + "|")
    for label, (deployment, workload, large) in cases.items():
        small_us, large_us = (
            1e6 * cpu_s(jaxsim.simulate, deployment(size), workload.at_rate(size), repeats=5) / len(workload)
            for size in (8, large)
        )
        print(f"| {label} | {small_us:.1f} | {large} | {large_us:.1f} | {large_us / small_us:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the traces")
    parser.add_argument("aisimulate", type=Path, help="its executable, in an environment of its own")
    arguments = parser.parse_args()
    azure = arguments.traces / "AzureLLMInferenceTrace_conv.csv"
    beside_peer(azure, arguments.aisimulate)
    by_size(jaxsim.read_trace(azure), jaxsim.read_trace(arguments.traces / "mooncake_conversation_first8000.jsonl"))


if __name__ == "__main__":
    main()
