"""Error against real vLLM runs, predicted from kernel profiles alone, as a Markdown table."""

import argparse
from pathlib import Path

import numpy as np

import jaxsim
from jaxsim.fit import fit_profile

RUNS = {"rtx4090-llama-3.1-8b": "rtx4090", "rtxpro6000-llama-3.1-8b": "rtxpro6000"}
TWO_GPU_RUN = "rtxpro6000-qwen3-30b-a3b"
STATED_LINK = {"hb_bandwidth": "16GB/s", "hb_latency": "20us"}  # LLMServingSim's, for that run.


def errors_percent(run: Path, **settings) -> dict[str, float]:
    """Signed error of each of the 15 statistics. `settings` are those of `validate`."""
    return jaxsim.validate(run, **settings).scored.set_index("metric").error_percent.to_dict()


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
