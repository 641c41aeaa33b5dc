"""Iteration times against measured Megatron-LM runs, each model size left out of the fit in turn.

python benchmarks/training_accuracy.py ../shared/data/training/measured_runs.csv
"""

import sys
from pathlib import Path

import numpy as np

from jaxsim.fit.calibration.cross_validation import cross_validate
from jaxsim.fit.calibration.solver import fit_terms
from jaxsim.fit.calibration.training_model import TrainingModel
from jaxsim.fit.observation import Observation
from jaxsim.fit.prediction import predict, set_up_all
from jaxsim.fit.prediction.comparison import Prediction, comparison_rows, scored
from jaxsim.fit.readers.training_table import read_training_table
from jaxsim.fit.training import is_timed, unscaled_setups

TARGET_PERCENT = {"timed": 2.5, "GPT-1T": 4.0, "all": 5.0}


def errors_percent(predictions: list[Prediction]) -> np.ndarray:
    """Each run's signed error."""
    return scored(comparison_rows(predictions)).error_percent.to_numpy()


def held_out_percent(runs: list[Observation], timed_only: bool = True) -> np.ndarray:
    """With each model left out in turn. Like the built-in scale, the folds are fitted to the timed runs by default."""
    model = TrainingModel(unscaled_setups(runs))
    may_fit = [is_timed(run) for run in runs] if timed_only else None
    held_out = cross_validate(model, fit_terms(model.terms, model), [run.group for run in runs], may_fit=may_fit)
    return errors_percent([held_out[index] for index in range(len(runs))])


def means_percent(runs: list[Observation], errors: np.ndarray) -> dict[str, float]:
    """The mean absolute error of each set of runs in `TARGET_PERCENT`."""
    groups = {"timed": [is_timed(run) for run in runs], "GPT-1T": [run.group == "GPT-1T" for run in runs]}
    return {name: np.abs(errors[rows]).mean() for name, rows in (groups | {"all": slice(None)}).items()}


def with_preset(runs: list[Observation], preset: str) -> list[Observation]:
    return [run._replace(settings=run.settings | {"preset": preset}) for run in runs]


def main(path: str) -> None:
    runs = read_training_table(Path(path))
    columns = {
        "held out": held_out_percent(runs),
        "built in": errors_percent(predict(set_up_all(runs))),
        "fit all 18": held_out_percent(runs, timed_only=False),
        "all as 2022": held_out_percent(with_preset(runs, "megatron-2022")),
        "unfitted": errors_percent(predict(unscaled_setups(runs))),
        "paper preset": errors_percent(predict(unscaled_setups(with_preset(runs, "rail-only-paper")))),
    }
    print("Error in %. 'built in' is in sample for the timed runs; the next two are held out.")
    print(f"{'':28}" + "".join(f"{name:>14}" for name in columns))
    for index, run in enumerate(runs):
        print(f"{run.id:28}" + "".join(f"{errors[index]:+14.1f}" for errors in columns.values()))
    for group, target in TARGET_PERCENT.items():
        means = (means_percent(runs, errors)[group] for errors in columns.values())
        print(f"{f'mean, {group} (target {target})':28}" + "".join(f"{mean:14.2f}" for mean in means))
    # HFU is a fixed count of FLOPs over the time.
    index = [run.id for run in runs].index("korthikanti-1T-selective")
    hfu_errors = (100 * (100 / (100 + errors[index]) - 1) for errors in columns.values())
    print(f"{'1T HFU (the paper: 1.8)':28}" + "".join(f"{error:+14.1f}" for error in hfu_errors))


if __name__ == "__main__":
    main(sys.argv[1])
