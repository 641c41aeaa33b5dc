"""Fitting the shipped `TrainingScale` to measured runs. `python -m jaxsim.fit.training RUNS.csv` writes it again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from jaxsim.errors import InputError
from jaxsim.files import write_whole
from jaxsim.fit.calibration.solver import fit_terms
from jaxsim.fit.calibration.training_model import TrainingModel
from jaxsim.fit.observation import ITERATION_TIME, Observation
from jaxsim.fit.prediction import set_up_all
from jaxsim.fit.prediction.setups import TrainingSetup
from jaxsim.fit.readers.training_table import read_training_table
from jaxsim.training import TrainingScale
from jaxsim.training.scale import TRAINING_SCALE_FILE

_STORED_DECIMALS = 3


def unscaled_setups(runs: Sequence[Observation]) -> list[TrainingSetup]:
    """Set up the runs with every ratio at 1, so that nothing of the shipped fit is in them."""
    return [setup.with_scale(TrainingScale()) for setup in set_up_all(runs) if isinstance(setup, TrainingSetup)]


def is_timed(run: Observation) -> bool:
    """Whether the run's source gives its seconds, and not only rounded TFLOP/s. The shipped fit takes only those."""
    return run.measured.statistics[ITERATION_TIME] > 0 and not run.measured.is_derived


def fit_scale(runs: Sequence[Observation]) -> TrainingScale:
    """The ratios that fit these training runs best."""
    model = TrainingModel(unscaled_setups(runs))
    return TrainingScale(*np.exp(fit_terms(model.terms, model).changes).tolist())


def refit(
    table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Training runs, one to a row.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")
    ] = TRAINING_SCALE_FILE,
) -> None:
    """Fit the ratios between the packs and a training run, to the runs whose times were given in seconds."""
    if not (runs := [run for run in read_training_table(table) if is_timed(run)]):
        raise InputError(f"{table} has no run whose iteration_s was reported. Give it some.")
    scale = {name: round(ratio, _STORED_DECIMALS) for name, ratio in fit_scale(runs)._asdict().items()}
    write_whole(output, json.dumps({"runs": [run.id for run in runs], "scale": scale}, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(refit)
