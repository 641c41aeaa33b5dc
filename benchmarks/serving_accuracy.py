"""Error against real vLLM runs, predicted from kernel profiles alone, as a Markdown table."""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsim
from jaxsim.fit import fit_profile

RUNS = {"rtx4090-llama-3.1-8b": "rtx4090", "rtxpro6000-llama-3.1-8b": "rtxpro6000"}
TWO_GPU_RUN = "rtxpro6000-qwen3-30b-a3b"
STATED_LINK = {"hb_bandwidth": "16GB/s", "hb_latency": "20us"}  # LLMServingSim's, for that run.
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}


def measured_ms(run: Path) -> dict[str, float]:
    """Mean and four percentiles of TTFT, TPOT and E2E, counted from the client's send."""
    rows = pd.DataFrame(map(json.loads, (run / "requests.jsonl").read_text().splitlines()))
    sent_s = rows.arrival_time + (rows.queued_ts - rows.arrival_time).min()
    latencies_s = {
        "ttft": rows.first_token_ts - sent_s,
        "tpot": (rows.last_token_ts - rows.first_token_ts) / (rows.output_toks - 1),
        "e2el": rows.last_token_ts - sent_s,
    }
    return {
        f"{statistic}_{name}_ms": 1e3 * (samples.mean() if statistic == "mean" else np.percentile(samples, rank))
        for name, samples in latencies_s.items()
        for statistic, rank in {"mean": None, **PERCENTILES}.items()
    }


def errors_percent(run: Path, **costs) -> dict[str, float]:
    """Signed error of each statistic. `costs` go to `deploy`, beside the settings that the run recorded."""
    meta = json.loads((run / "meta.json").read_text())
    recorded = "max_num_seqs max_num_batched_tokens max_model_len data_parallel_size enable_expert_parallel"
    settings = {name: value for name, value in meta["engine_kwargs"].items() if name in recorded.split()}
    blocks = meta.get("kv_cache", {}).get("num_gpu_blocks")
    deployment = jaxsim.deploy(meta["model"], **costs, **settings, num_gpu_blocks_override=blocks)
    summary = jaxsim.simulate(deployment, jaxsim.read_trace(run / "trace.jsonl")).summary
    return {name: 100 * (float(summary[name]) / value - 1) for name, value in measured_ms(run).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds profiles/ and serving_runs/")
    data = parser.parse_args().data
    print("| Run | Variant | Mean absolute error | Worst |\n| --- | --- | --- | --- |")
    for name in (*RUNS, TWO_GPU_RUN):
        profile = data / "profiles" / "llmservingsim" / name
        variants = {
            label: {"costs": fit_profile(profile, use_skew=use_skew), **STATED_LINK}
            for label, use_skew in {"by default": None, "skew.csv used": True, "skew.csv left out": False}.items()
        }
        if name == TWO_GPU_RUN:
            variants["uniform routing"] = variants["by default"] | {"expert_skew": 0}
            variants["the GPU's own link"] = {"costs": variants["by default"]["costs"]}
        for label, settings in variants.items():
            errors = errors_percent(data / "serving_runs" / name, **settings)
            worst = max(errors, key=lambda statistic: abs(errors[statistic]))
            print(
                f"| {name} | {label} | {np.mean(np.abs(list(errors.values()))):.2f}% | {errors[worst]:+.1f}% {worst} |"
            )


if __name__ == "__main__":
    main()
