"""How well packs predict what they were not fitted to, as Markdown tables.

The derived terms on other profiles; real serving runs; and each GPU from its spec sheet and other families' packs.
"""

import argparse
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxsim
from jaxsim.costs import DerivedTerms, KernelCosts
from jaxsim.costs.pack import PACK_FAMILIES, nearest_pack
from jaxsim.fit.derived import fit_derived_terms, profile_ratios
from jaxsim.specs import load_gpu, load_model
from jaxsim.step import CostScale, Shard, hardware_of, step_cost, uniform_batch
from jaxsim.step.hardware import spec_sheet

TRAINING_PROFILE = "rtx4090-llama-3.1-8b"
LLAMA_RUNS = {"rtxpro6000": "rtxpro6000-llama-3.1-8b", "rtx4090": TRAINING_PROFILE}

# With their tensor-parallel sizes: dense, MoE, MLA and sliding-window models, at four precisions.
MODELS = {
    "Meta-Llama-3.1-8B": 1,
    "Meta-Llama-3.1-70B": 4,
    "Qwen3-32B-FP8": 2,
    "Qwen3-30B-A3B": 1,
    "Mixtral-8x7B-v0.1": 2,
    "DeepSeek-R1": 8,
    "gpt-oss-120b": 2,
}
STEPS = {  # Decodes, their context, prefill tokens, cached tokens.
    "decode": [(decodes, context, 0, 0) for decodes in (1, 8, 32, 128) for context in (1024, 8192)],
    "prefill": [(0, 0, tokens, cached) for tokens in (128, 512, 2048, 8192) for cached in (0, 8192)],
    "mixed": [(decodes, 2048, tokens, 0) for decodes in (16, 64) for tokens in (256, 512, 1024, 2048)],
}


def terms_of_the_4090(data: Path) -> DerivedTerms:
    """With its skew.csv, the only batches of unequal contexts on that GPU, though its manifest disowns the file."""
    return fit_derived_terms([data / "profiles" / "llmservingsim" / TRAINING_PROFILE], use_skew=True)


def serving_errors(data: Path, gpu: str, terms: DerivedTerms | None) -> dict[str, float]:
    """Of mean latencies in the Llama run on `gpu`, in percent: by its pack with `terms`, or else by its profile."""
    run = data / "serving_runs" / LLAMA_RUNS[gpu]
    meta = json.loads((run / "meta.json").read_text())
    limits = {name: meta["engine_kwargs"][name] for name in ("max_num_seqs", "max_num_batched_tokens", "max_model_len")}
    blocks = meta.get("kv_cache", {}).get("num_gpu_blocks")
    deployment = jaxsim.deploy(meta["model"], gpu, use_profile=terms is None, num_gpu_blocks_override=blocks, **limits)
    deployment = dataclasses.replace(deployment, hardware=hardware_of(load_gpu(gpu), terms=terms))
    summary = jaxsim.simulate(deployment, jaxsim.read_trace(run / "trace.jsonl")).summary

    real = pd.read_json(run / "requests.jsonl", lines=True, convert_dates=False, precise_float=True)
    sent_s = real.arrival_time + (real.queued_ts - real.arrival_time).min()
    measured_s = {
        "ttft": real.first_token_ts - sent_s,
        "tpot": (real.last_token_ts - real.first_token_ts) / (real.output_toks - 1),
        "e2el": real.last_token_ts - sent_s,
    }
    return {name: float(summary[f"mean_{name}_ms"] / (10 * each_s.mean()) - 100) for name, each_s in measured_s.items()}


def spec_sheet_errors(gpu_name: str, models: dict[str, int] = MODELS) -> pd.DataFrame:
    """Step times from the spec sheet and another family's pack against those from the GPU's own, in percent."""
    gpu = load_gpu(gpu_name)
    other = nearest_pack(spec_sheet(gpu, gpu.name), excluding=[PACK_FAMILIES[gpu_name]])
    steps = pd.DataFrame([(kind, *step) for kind, each in STEPS.items() for step in each]).set_index(0)
    errors = []
    for name, degree in models.items():
        model = load_model(name)
        scaled_s, own_s = (
            _steps_s(
                step_cost(Shard(model, degree, KernelCosts(), hardware), CostScale()),
                model.sliding_window,
                steps.to_numpy(),
            )
            for hardware in (hardware_of(gpu, other), hardware_of(gpu))
        )
        errors.append(
            pd.DataFrame({"model": name, "kind": steps.index, "error": 100 * np.asarray(scaled_s / own_s - 1)})
        )
    return pd.concat(errors).assign(gpu=gpu_name, source=other.spec.name)


@jax.jit
def _steps_s(cost, window, steps):
    return jax.vmap(lambda sizes: cost.step_s(uniform_batch(cost, window, *sizes)))(steps)


def print_table(headings: list[str], rows: Iterable[Iterable[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with profiles/llmservingsim and serving_runs")
    data = parser.parse_args().data
    terms = terms_of_the_4090(data)

    folders = sorted((data / "profiles" / "llmservingsim").iterdir())
    ratios = {
        folder.name: jax.device_get(jax.jit(profile_ratios([folder], use_skew=True))(terms)) for folder in folders
    }
    print_table(
        ["Median error, %", *ratios[TRAINING_PROFILE]],
        (
            [name, *(f"{100 * np.median(abs(each - 1)):.1f}" for each in kinds.values())]
            for name, kinds in ratios.items()
        ),
    )
    print_table(
        ["Llama run on", "Costs", "Mean TTFT", "Mean TPOT", "Mean E2E"],
        (
            [gpu, label, *(f"{error:+.1f}%" for error in serving_errors(data, gpu, chosen).values())]
            for gpu in LLAMA_RUNS
            for label, chosen in (("profile", None), ("pack", terms))
        ),
    )

    errors = pd.concat(map(spec_sheet_errors, PACK_FAMILIES)).assign(error=lambda rows: rows.error.abs())
    groups = [*errors.groupby(["gpu", "source"], sort=False), (("all", ""), errors)]
    print_table(
        ["GPU", "Scaled from", "Median", "p90", *STEPS],
        (
            [
                *map(str, names),
                *(f"{error:.1f}" for error in rows.error.quantile([0.5, 0.9])),
                *(f"{rows.error[rows.kind == kind].median():.1f}" for kind in STEPS),
            ]
            for names, rows in groups
        ),
    )


if __name__ == "__main__":
    main()
