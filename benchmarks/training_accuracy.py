"""Iteration times against measured Megatron-LM runs, each model size left out of the fit in turn.

python benchmarks/training_accuracy.py ../shared/data/training/measured_runs.csv
"""

import sys

import numpy as np

from jaxsim.fit.training import held_out_s
from jaxsim.fit.training_table import Run, read_runs
from jaxsim.training import TrainingScale
from jaxsim.training.scale import builtin_scale

TARGET_PERCENT = {"timed": 2.5, "GPT-1T": 4.0, "all": 5.0}


def errors_percent(runs: list[Run], predicted_s) -> np.ndarray:
    return 100 * (np.array(predicted_s) / [run.measured_s for run in runs] - 1)


def held_out_percent(runs: list[Run]) -> np.ndarray:
    """As the built-in scale is fitted: on the runs whose source gives seconds."""
    return errors_percent(runs, held_out_s(runs, [run.is_timed for run in runs]))


def means_percent(runs: list[Run], errors: np.ndarray) -> dict[str, float]:
    groups = {"timed": [run.is_timed for run in runs], "GPT-1T": [run.job.model.name == "GPT-1T" for run in runs]}
    return {name: np.abs(errors[rows]).mean() for name, rows in (groups | {"all": slice(None)}).items()}


def main(path: str) -> None:
    runs = read_runs(path)
    one_software, paper = read_runs(path, "megatron-2022"), read_runs(path, "rail-only-paper")
    columns = {
        "held out": held_out_percent(runs),
        "built in": errors_percent(runs, [run.predicted_s(builtin_scale()) for run in runs]),
        "fit all 18": errors_percent(runs, held_out_s(runs, [True] * len(runs))),
        "all as 2022": held_out_percent(one_software),
        "unfitted": errors_percent(runs, [run.predicted_s(TrainingScale()) for run in runs]),
        "paper preset": errors_percent(runs, [run.predicted_s(TrainingScale()) for run in paper]),
    }
    print("Error in %. 'built in' is in sample for the timed runs; the next two are held out.")
    print(f"{'':28}" + "".join(f"{name:>14}" for name in columns))
    for index, run in enumerate(runs):
        print(f"{run.name:28}" + "".join(f"{errors[index]:+14.1f}" for errors in columns.values()))
    for group, target in TARGET_PERCENT.items():
        means = (means_percent(runs, errors)[group] for errors in columns.values())
        print(f"{f'mean, {group} (target {target})':28}" + "".join(f"{mean:14.2f}" for mean in means))
    # HFU is a fixed count of FLOPs over the time.
    index = [run.name for run in runs].index("korthikanti-1T-selective")
    hfu_errors = (100 * (100 / (100 + errors[index]) - 1) for errors in columns.values())
    print(f"{'1T HFU (the paper: 1.8)':28}" + "".join(f"{error:+14.1f}" for error in hfu_errors))


if __name__ == "__main__":
    main(sys.argv[1])
