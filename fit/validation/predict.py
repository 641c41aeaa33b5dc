"""Predicting what was measured."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsim.costs import Costs, load_costs
from jaxsim.errors import InputError
from jaxsim.fit.devices import check_same_gpu
from jaxsim.fit.points import METRICS, Point, points_notes, predict_points, set_up_points
from jaxsim.fit.training_table import set_up_run
from jaxsim.fit.validation.run import Requests
from jaxsim.fit.validation.settings import check_names
from jaxsim.fit.validation.sources import Sources, read_measured
from jaxsim.fit.validation.trials import Trial, set_up_trials
from jaxsim.fit.validation.validation import ROW_COLUMNS, Distributions, Validation
from jaxsim.serving import simulate
from jaxsim.serving.disaggregation import PREFIXES
from jaxsim.specs import Gpu, load_gpu

Progress = Callable[[str, float, float | None], None]


def quietly(stage: str, done: float, total: float | None) -> None:
    pass


def validate(
    measured: Sources,
    gpu: str | Path | Gpu | None = None,
    *,
    costs: str | Path | Costs | None = None,
    diagnostic_queue_wait_s: float = 1.0,
    range_ratio: float = 0.0,
    progress: Progress = quietly,
    **settings: Any,
) -> Validation:
    """Predict run folders, results of `vllm bench serve`, and tables of benchmarks or of training runs.

    `settings` are arguments of `deploy`, and override those recorded. What ran on another GPU than that of `gpu` or
    `costs` is not predicted. `range_ratio` spreads the lengths of a result that has only their totals.
    """
    if not diagnostic_queue_wait_s >= 0:
        raise InputError(f"The diagnostic queue wait is {diagnostic_queue_wait_s} s; give a time of at least 0.")
    gpu, costs = loaded_hardware(gpu, costs)
    settings = check_names(settings)
    progress("Reading", 0, None)
    runs, points, training = read_measured(measured, range_ratio)
    trials, notes = set_up_trials(runs, gpu, costs, settings)
    rows, waits, distributions = [], [], []
    for done, trial in enumerate(trials):
        progress("Simulating runs", done, len(trials))
        predicted, reason = {}, trial.reason
        if trial.deployment is not None:
            result = simulate(trial.deployment, trial.workload)
            if not (reason := trial.refusal(result)):
                predicted, requests = trial.predicted(result), trial.measured.requests
                waits.append((trial.cell, *_p99_queue_wait_s(trial, Requests.of(result))))
                samples_s = None if requests is None else requests.samples_s()
                distributions.append(Distributions(trial.id, trial.cell, samples_s, trial.samples_s(result)))
                notes += trial.deployment.notes(result)
        for name, value in trial.measured.statistics.items():
            why = "" if name in predicted else reason or "A simulation does not give this statistic."
            rows.append((trial.id, name, value, predicted.get(name, math.nan), why, trial.cell))
    if trials and not (waits or points or training):
        raise InputError(f"{trials[0].id}: {rows[0][ROW_COLUMNS.index('reason')]}")
    for table in points:
        progress("Simulating benchmarks", 0, None)
        predictions = predict_points(table, points_on(table, gpu, costs, settings))
        notes += points_notes(table)
        rows += predictions.assign(cell=cells_of_points(table))[ROW_COLUMNS].itertuples(index=False)
    for table in training:
        for done, row in enumerate(table.itertuples()):
            progress("Timing training runs", done, len(table))
            rows.append(_training_row(row, gpu, costs))
    if settings and not (runs or points):
        raise InputError(f"{', '.join(settings)} cannot go with training runs. Give their settings in the table.")
    cells = _cells(waits, diagnostic_queue_wait_s)
    return Validation(pd.DataFrame(rows, columns=ROW_COLUMNS), cells, distributions, list(dict.fromkeys(notes)))


def loaded_hardware(gpu: str | Path | Gpu | None, costs: str | Path | Costs | None) -> tuple[Gpu | None, Costs | None]:
    if gpu is not None and costs is not None:
        raise InputError("Give a GPU (--gpu) or a cost file (--costs), which names its own GPU, but not both.")
    return (
        load_gpu(gpu) if isinstance(gpu, str | Path) else gpu,
        load_costs(costs) if isinstance(costs, str | Path) else costs,
    )


def points_on(table: pd.DataFrame, gpu: Gpu | None, costs: Costs | None, settings: dict[str, Any]) -> list[Point]:
    if unfit := [name for name in settings if name == "model" or name.startswith(PREFIXES)]:
        raise InputError(f"{unfit[0]} cannot be set for a table, whose rows each name a model on one pool of GPUs.")
    points = set_up_points(table, costs, **settings, **({"gpu": gpu} if gpu else {}))
    for index, device in enumerate(table.gpu if gpu else ()):
        try:
            check_same_gpu(device, gpu)  # type: ignore[arg-type]
        except InputError as error:
            points[index] = Point(points[index].id, None, None, reason=str(error))
    return points


def cells_of_points(table: pd.DataFrame) -> pd.Series:
    """Repeats of one setting are trials of a cell, which is named after the first."""
    setting = [name for name in table if name not in ("id", *METRICS)]
    return table.groupby(setting, dropna=False).id.transform("first")


def _training_row(row: Any, gpu: Gpu | None, costs: Costs | None) -> tuple[Any, ...]:
    try:
        predicted_s, reason = float(set_up_run(row, gpu, costs).predicted_s()), ""
    except InputError as error:
        predicted_s, reason = math.nan, str(error)
    return row.run_id, "iteration_s", row.iteration_s, predicted_s, reason, row.run_id


def _p99_queue_wait_s(trial: Trial, simulated: Requests) -> tuple[float, bool]:
    requests = trial.measured.requests
    if requests is not None and not np.isnan(requests.queue_wait_s).all():
        return float(np.nanpercentile(requests.queue_wait_s, 99)), True
    return float(np.nanpercentile(simulated.queue_wait_s, 99)), False


def _cells(waits: list[tuple[str, float, bool]], most_wait_s: float) -> pd.DataFrame:
    by_cell = pd.DataFrame(waits, columns=["cell", "wait_s", "measured"]).groupby("cell", sort=False)
    cells = by_cell.agg(trials=("wait_s", "size"), p99_queue_wait_s=("wait_s", "max"), measured=("measured", "all"))
    return cells.assign(diagnostic=cells.p99_queue_wait_s > most_wait_s)
