"""Other optimisers, on the same evaluator and the same levels of each variable as `jaxsim.optimize`."""

import numpy as np
import optuna

from jaxsim.search.optimizer.goal import Goal
from jaxsim.search.optimizer.trials import Trials

PENALTY = 5.0  # For each unit of violation, in log loss. It exceeds what any of the studies' limits is worth.
INVALID = 50.0


def scored(trials: Trials, goal: Goal, point: tuple[int, ...]) -> tuple[float, float]:
    """The loss and the violation. A design that was seen before costs nothing."""
    trials.evaluate([point])
    row = len(trials) - 1 if trials.points[-1] == point else trials.points.index(point)
    if trials.rows[row]["reason"]:
        return INVALID, INVALID
    design = trials.trial(row)
    scores = goal.scores(lambda metric: np.array([design.value_of(metric)]))
    return (INVALID, INVALID) if np.isinf(scores.violation[0]) else (scores.loss[0], scores.violation[0])


def run_optuna(trials: Trials, goal: Goal, seed: int, name: str) -> None:
    """TPE takes categories and constraints as such. CMA-ES takes neither, so it has integers and a penalty."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if name == "TPE":
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
    else:
        sampler = optuna.samplers.CmaEsSampler(seed=seed, with_margin=True)
    study = optuna.create_study(sampler=sampler)

    def index(trial: optuna.Trial, axis) -> int:
        if axis.is_fine:
            return int(axis.nearest(trial.suggest_float(axis.name, 0, 1)))
        if axis.is_ordered or name != "TPE":
            return trial.suggest_int(axis.name, 0, len(axis) - 1)
        return trial.suggest_categorical(axis.name, range(len(axis)))

    repeats = 0
    while not trials.is_full and repeats < 200:  # CMA-ES may converge on one design.
        trial, count = study.ask(), len(trials)
        loss, violation = scored(trials, goal, tuple(index(trial, axis) for axis in trials.space.axes))
        if name == "TPE":
            trial.set_constraint("violation", float(violation))
        study.tell(trial, loss if name == "TPE" else loss + PENALTY * violation)
        repeats = 0 if len(trials) > count else repeats + 1
