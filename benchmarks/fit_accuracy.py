"""Held-out error and run time of `jaxsim fit` on every per-model profile, and its step times beside the pack's.

With `--output jaxsim/costs/builtin`, this refits the built-in costs, which are LLMServingSim's profiles.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jaxsim
from jaxsim.costs import Calibration, Costs, KernelCosts
from jaxsim.serving.engines import DEFAULT_ENGINE
from jaxsim.specs import Parallelism
from jaxsim.step import Shard, hardware_of, step_cost, uniform_batch

JAXSIM = [sys.executable, "-c", "from jaxsim.cli import main; main()"]
ERRORS = ("prefill", "decode", "long_decode", "mixed", "all_attention", "skew", "chunks", "dense", "head", "moe")


class Step(NamedTuple):
    decodes: int = 0
    context: int = 0
    prefill_tokens: int = 0
    cached: int = 0


STEPS = {
    "1 decode": Step(decodes=1, context=1024),
    "64 decodes": Step(decodes=64, context=2048),
    "Chunk of 2,048": Step(prefill_tokens=2048, cached=2048),
}

LLAMA_2_7B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


class Source(NamedTuple):
    """A profile, with the model and GPU that it needs to be given."""

    folder: Path
    model: str | None = None
    gpu: str | None = None


def per_model_profiles(data: Path, scratch: Path) -> list[Source]:
    """The public per-model profiles under `data`. `scratch` gets the config of the model that is not built in."""
    llama_2 = scratch / "Llama-2-7b" / "config.json"
    llama_2.parent.mkdir()
    llama_2.write_text(json.dumps(LLAMA_2_7B))
    return [
        *map(Source, sorted((data / "llmservingsim").glob("*/"))),
        Source(data / "frontier" / "a800-llama-2-7b", str(llama_2), "a800"),
        Source(data / "frontier" / "a800-qwen3-30b-a3b", "Qwen3-30B-A3B", "a800"),
        Source(data / "frontier" / "h800-llama-3.1-405b-fp8", "Meta-Llama-3.1-405B", "h800"),
    ]


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print()


def run_fit(source: Source, output: Path, *flags: str) -> dict[str, Any]:
    """Run `jaxsim fit` in a process of its own, and return what it prints with `--json`."""
    names = [f"--{option}={name}" for option, name in (("model", source.model), ("gpu", source.gpu)) if name]
    command = [*JAXSIM, "fit", str(source.folder), *names, "-o", str(output), "--json", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def step_ratios(costs: Costs, degree: int) -> list[str]:
    """The fitted time of each of `STEPS`, over its time by the pack alone."""
    fitted, pack = (
        step_cost(
            Shard(costs.model, Parallelism(degree), kernels, hardware_of(costs.gpu), DEFAULT_ENGINE.kernels),
            Calibration(),
        )
        for kernels in (costs.kernels(costs.model, degree), KernelCosts())
    )
    times_s = [[cost.step_s(uniform_batch(cost, 0, *sizes)) for cost in (fitted, pack)] for sizes in STEPS.values()]
    return [f"{fitted_s / pack_s:.2f}" for fitted_s, pack_s in times_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", type=Path, help="a folder that holds llmservingsim/ and frontier/")
    parser.add_argument("--output", type=Path, help="a folder to keep the cost files of LLMServingSim's profiles in")
    arguments = parser.parse_args()

    errors, gates, steps = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for source in per_model_profiles(arguments.profiles, scratch):
            name = source.folder.name
            output = (arguments.output if arguments.output and not source.model else scratch) / f"{name}.json"
            start_s = time.perf_counter()
            report = run_fit(source, output)
            seconds = f"{time.perf_counter() - start_s:.1f}"
            fits = {name: output}
            if any("CUDA events" in note for note in report["notes"]):
                fits[f"{name}, `--keep-launch`"] = scratch / "launch.json"
                run_fit(source, scratch / "launch.json", "--keep-launch")
            for degree, scores in report["held_out"].items():
                cells = [f"{scores[error]['mean_percent']:.2f}" if error in scores else "" for error in ERRORS]
                errors.append([name, degree, *cells, seconds])
                gate = report["gate"]["by_degree"][degree]
                worst = f"{gate['held_out']['worst_percent']:.0f}" if gate["held_out"] else ""
                gates.append(
                    [name, degree, str(gate["contexts"]), f"{gate['grid_percent']:.2f}", worst, gate["verdict"]]
                )
            for label, path in fits.items():
                costs = jaxsim.load_costs(path)
                steps += [[label, str(degree), *step_ratios(costs, degree)] for degree in costs.by_degree]
    print_table(["Profile", "TP", *ERRORS, "seconds"], errors)
    print_table(["Profile", "TP", "Contexts", "Grid MAPE", "Worst held out", "Verdict"], gates)
    print_table(["Profile", "TP", *STEPS], steps)


if __name__ == "__main__":
    main()
