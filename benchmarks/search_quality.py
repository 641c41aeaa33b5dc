"""How near `jaxsim.optimize` comes to the best design, and how soon.

python benchmarks/search_quality.py optimum    # Against trying every design.
python benchmarks/search_quality.py peers      # Against Optuna's TPE and CMA-ES.
"""

import argparse
import math
import time
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from search_studies import ENUMERABLE, LARGE

import jaxsim
from jaxsim.search import Evaluator
from jaxsim.search.devices import single_threaded_blas
from jaxsim.search.optimizer.goal import goal_of
from jaxsim.search.optimizer.relaxations import relaxation_of
from jaxsim.search.optimizer.space import space_of
from jaxsim.search.optimizer.strategy import Strategy, usual_patience
from jaxsim.search.optimizer.trials import Trials

NEAR = math.log(1.01)


class CachedEvaluator(Evaluator):
    """An evaluator with a cache, so that the seeds of one study simulate nothing twice."""

    def __init__(self, study):
        super().__init__(study)
        self.known = {}

    def rows(self, designs):
        new = [design for design in designs if tuple(design.values()) not in self.known]
        self.known |= zip((tuple(design.values()) for design in new), super().rows(new) if new else [], strict=True)
        return [self.known[tuple(design.values())] for design in designs]


def gaps_to_optimum(evaluator, seeds):
    """The exhaustive answer, and for each seed the search's answer and how much worse it is."""
    optimum = jaxsim.optimize(evaluator, exhaustive=True)
    answers = [jaxsim.optimize(evaluator, seed=seed, exhaustive=False) for seed in range(seeds)]
    (best,) = optimum.best.objectives
    return (
        optimum,
        answers,
        [abs(each.best.objectives[0] / best - 1) if each.feasible else math.inf for each in answers],
    )


def against_the_optimum(seeds):
    print("| Study | Designs | Within 1% of the best | Tried, mean | Seeds within 1% | Worst gap | Broken |")
    for name, study in ENUMERABLE.items():
        optimum, answers, gaps = gaps_to_optimum(CachedEvaluator(study), seeds)
        table = optimum.history
        near = abs(table[study.objectives[0].metric][table["feasible"]] / optimum.best.objectives[0] - 1) <= 0.01
        broken = sum(not each.best.metrics["feasible"] for each in answers)
        tried = np.mean([len(each.history) for each in answers])
        cells = len(table), near.sum(), f"{tried:.0f}", f"{sum(gap <= 0.01 for gap in gaps)} of {seeds}"
        print("", name, *cells, f"{max(gaps):.1%}", broken, "", sep=" | ", flush=True)


class Reached(Exception):
    """A run has come near enough to the best known design."""


class Progress(NamedTuple):
    """Where a run stood after one batch of designs."""

    best_loss: float  # Of the feasible designs so far.
    simulations: int
    gradient_s: float
    total_s: float


@dataclass
class Run:
    """One optimiser's progress, and the CPU-seconds that it has spent on gradients and on simulations."""

    steps: list[Progress]
    gradient_s: float = 0.0
    simulation_s: float = 0.0

    @property
    def end(self):
        return self.steps[-1]

    def to_reach(self, loss, simulation_s):
        """The simulations and the seconds that it took to reach `loss`. Gradients count by the time that they took."""
        for step in self.steps:
            if step.best_loss <= loss:
                return step.simulations + step.gradient_s / simulation_s, step.total_s
        return math.inf, math.inf


def run(study, method, seed, most, enough=-math.inf):
    """Run one optimiser, until its loss is `enough`. It builds its designs anew.

    Compilations are shared, and made beforehand.
    """
    from search_peers import run_optuna

    goal, record, evaluator = goal_of(study), Run([]), Evaluator(study)

    def timed(function, account):
        def call(*arguments):
            before = time.process_time()
            result = function(*arguments)
            setattr(record, account, getattr(record, account) + time.process_time() - before)
            return result

        return call

    def note():
        scores = trials.scores(goal)
        best = scores.loss[scores.best] if scores.has_feasible else math.inf
        record.steps.append(Progress(best, trials.simulations, record.gradient_s, time.process_time() - start))
        if best <= enough:
            raise Reached

    evaluator.rows = timed(evaluator.rows, "simulation_s")
    trials, start = Trials(evaluator, space_of(study), most, note), time.process_time()
    try:
        if method in ("TPE", "CMA-ES"):
            run_optuna(trials, goal, seed, method)
        else:
            relaxation = relaxation_of(trials, {"jaxsim": None, "no gradients": False}[method])
            if relaxation:
                around = timed(relaxation.around, "gradient_s")
                relaxation.around = lambda row: timed(around(row), "gradient_s")
            Strategy(trials, relaxation, seed).improve(goal, usual_patience(trials.space))
    except Reached:
        pass
    return record


def against_peers(seeds, most, methods, studies):
    print("| Study | Method | Runs within 1% | Simulations, median | CPU-seconds, median | Median gap at the end |")
    for name, study in studies.items():
        run(study, "jaxsim", seeds, 34 if study.kind == "serving" else 11)  # To compile.
        runs = {"jaxsim": [run(study, "jaxsim", seed, min(most, 120)) for seed in range(seeds)]}
        for method in methods[1:]:
            best = min(each.end.best_loss for done in runs.values() for each in done)
            runs[method] = [run(study, method, seed, most, best + NEAR) for seed in range(seeds)]
        everything = [each for done in runs.values() for each in done]
        best = min(each.end.best_loss for each in everything)
        simulation_s = sum(each.simulation_s for each in everything) / sum(each.end.simulations for each in everything)
        for method, done in runs.items():
            costs = np.array([each.to_reach(best + NEAR, simulation_s) for each in done])
            (count, seconds), gap = np.median(costs, axis=0), np.median([each.end.best_loss - best for each in done])
            if math.isinf(count):
                count, seconds = np.median([(each.end.simulations, each.end.total_s) for each in done], axis=0)
            over = "" if np.isfinite(np.median(costs[:, 0])) else "over "
            cells = f"{np.isfinite(costs[:, 0]).sum()} of {seeds}", f"{over}{count:.0f}", f"{over}{seconds:.1f}"
            print("", name, method, *cells, f"{math.expm1(gap):.1%}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["optimum", "peers"])
    parser.add_argument("--seeds", type=int, help="By default 5 against the optimum, and 3 against the peers.")
    parser.add_argument("--most", type=int, default=300, help="Designs in one run.")
    parser.add_argument("--methods", nargs="*", default=["TPE", "CMA-ES"], help="Or 'no gradients'.")
    parser.add_argument("--study", default="", help="Only those with this in their name.")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*experimental feature")
    with single_threaded_blas():
        if options.what == "optimum":
            against_the_optimum(options.seeds or 5)
        else:
            chosen = {name: study for name, study in LARGE.items() if options.study in name}
            against_peers(options.seeds or 3, options.most, ["jaxsim", *options.methods], chosen)
