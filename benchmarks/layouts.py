"""Serve a small load on every combination of TP, PP, DP and EP, and count those that end and those refused."""

import collections
import itertools

import jaxsim
from jaxsim.specs.parallelism import ALL2ALL_BACKENDS

GRID = {
    "tensor_parallel_size": (1, 2, 3, 16),
    "data_parallel_size": (1, 2, 5, 8),
    "enable_expert_parallel": (False, True),
    "all2all_backend": ALL2ALL_BACKENDS,
}


def outcomes(model: str, workload: jaxsim.Workload, grid: dict[str, tuple], **fixed) -> dict[tuple, str]:
    """For each combination, "ended" or the reason for which it was refused."""
    found = {}
    for values in itertools.product(*grid.values()):
        try:
            deployment = jaxsim.deploy(model, **dict(zip(grid, values, strict=True)), **fixed)
        except jaxsim.InputError as error:
            found[values] = str(error)
            continue
        summary = jaxsim.simulate(deployment, workload).summary
        is_whole = summary["total_output_tokens"] == workload.output_tokens.sum() and 0 < summary["duration"] < 1e6
        found[values] = "ended" if is_whole else "lost requests"
    return found


def main() -> None:
    workload = jaxsim.generate(200, input_len=1000, output_len=50, range_ratio=0.9, request_rate=100)
    print("| Model | PP | Ended | Refused | Lost requests |\n| --- | --- | --- | --- | --- |")
    for stages, model in itertools.product((1, 3), ("Meta-Llama-3.1-8B", "Qwen3-30B-A3B", "DeepSeek-R1")):
        found = outcomes(model, workload, GRID, gpu="h200", pipeline_parallel_size=stages)
        counts = collections.Counter(found.values())
        ended, lost = counts["ended"], counts["lost requests"]
        print(f"| {model} | {stages} | {ended} | {len(found) - ended - lost} | {lost} |", flush=True)


if __name__ == "__main__":
    main()
