"""Elasticities against the slope of the exact simulation over ±4%, on a trace from light load to overload."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxsim
from jaxsim.serving.sensitivity import inputs_of, scaled

MEANS = ["mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms"]
TAILS = ["p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms", "request_goodput"]
# An error is within tolerance if it is within the fraction of the slope, or the absolute amount.
TOLERANCES = {**dict.fromkeys(MEANS, (0.1, 0.05)), **dict.fromkeys(TAILS, (0.3, 0.15))}
CHANGES = np.linspace(-0.04, 0.04, 9)

SETTINGS = {
    "128 sequences": {"gpu": "rtxpro6000", "max_num_seqs": 128, "max_num_batched_tokens": 2048},
    "vLLM's defaults": {"gpu": "rtxpro6000"},
    "TP 2": {"gpu": "rtxpro6000", "tensor_parallel_size": 2, "max_num_seqs": 128, "max_num_batched_tokens": 2048},
    "RTX 4090": {"gpu": "rtx4090", "num_gpu_blocks_override": 2588},
}
RATES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0)
STEEP = 4  # Mean TTFT's elasticity to the rate, above which a load is at the edge of saturation.


class Group(NamedTuple):
    """The cases that one row of the last table counts."""

    loads: str
    statistics: str
    inputs: str


def slopes(deployment, workload, slo, inputs, statistics) -> dict[str, dict[str, float]]:
    """By input and statistic: the least-squares slope of the logarithm, over nine exact runs."""

    def logarithms(name, change):
        summary = jaxsim.simulate(*scaled(deployment, workload, {name: 1 + change}), slo).summary
        return np.log([summary[statistic] for statistic in statistics])

    def by_statistic(name):
        fitted, _ = np.polyfit(CHANGES, [logarithms(name, change) for change in CHANGES], 1)
        return dict(zip(statistics, fitted, strict=True))

    return {name: by_statistic(name) for name in inputs}


def errors_in_tolerances(deployment, workload) -> dict[tuple[str, str], float]:
    """By statistic and input; at most 1 passes. The SLO is near the 80th percentiles of TTFT and TPOT."""
    result = jaxsim.simulate(deployment, workload)
    slo = jaxsim.Slo(*(1.02 * np.percentile(times_s, 80) for times_s in (result.ttft_s, result.tpot_s)))
    elasticity = jaxsim.elasticities(deployment, workload, slo)
    return {
        (statistic, name): abs(elasticity[statistic][name] - slope[statistic])
        / max(share * abs(slope[statistic]), least)
        for name, slope in slopes(deployment, workload, slo, inputs_of(deployment), TOLERANCES).items()
        for statistic, (share, least) in TOLERANCES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace = jaxsim.read_trace(parser.parse_args().trace)
    print("| Settings | Rate | Mean TTFT, s | Its elasticity | Preemptions | Worst mean | Worst tail | Misses |")
    print("| --- " * 8 + "|")
    passes = defaultdict(list)
    for label, settings in SETTINGS.items():
        deployment = jaxsim.deploy("Meta-Llama-3.1-8B", **settings)
        for rate in RATES:
            workload = trace.at_rate(rate)
            summary, errors = jaxsim.simulate(deployment, workload).summary, errors_in_tolerances(deployment, workload)
            steepness = jaxsim.elasticities(deployment, workload)["mean_ttft_ms"]["rate"]
            worst_mean, worst_tail = (
                max(error for (statistic, _), error in errors.items() if statistic in kind) for kind in (MEANS, TAILS)
            )
            misses = ", ".join(" by ".join(key) for key, error in errors.items() if error > 1)
            print(
                f"| {label} | {rate} | {summary['mean_ttft_ms'] / 1e3:.2f} | {steepness:.1f} "
                f"| {summary['preemptions']} | {worst_mean:.2f} | {worst_tail:.2f} | {misses} |",
                flush=True,
            )
            for (statistic, name), error in errors.items():
                group = Group(
                    loads="steep" if steepness > STEEP else "other",
                    statistics="means" if statistic in MEANS else "tails",
                    inputs="rate" if name == "rate" else "costs",
                )
                passes[group].append(error <= 1)
    print("\n| Loads | Statistics | Inputs | Within tolerance |\n" + "| --- " * 4 + "|")
    for group, within in sorted(passes.items()):
        print(f"| {' | '.join(group)} | {sum(within)} of {len(within)} |")


if __name__ == "__main__":
    main()
