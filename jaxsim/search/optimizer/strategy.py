"""The order of a search: which designs to try next, when to stop, and which other goals to pursue afterwards."""

import numpy as np

from jaxsim.search.goals import Objective
from jaxsim.search.optimizer.descent import MultiStart, Relaxation
from jaxsim.search.optimizer.goal import Goal, Limit
from jaxsim.search.optimizer.sampler import GpSampler
from jaxsim.search.optimizer.space import Space
from jaxsim.search.optimizer.trials import Trials
from jaxsim.search.sweep_table import undominated

LOOSENING = 0.1  # Of a limit, to find what it costs.
_NOTICEABLE = 1e-3  # A smaller improvement is kept, but does not prolong the search.
_EARLY = 4  # Designs for each variable, in which the sampler alone gains fastest.
_INVALID_WEIGHT = 0.25  # Of a simulation, in the patience.
_BATCH_GROWTH = 32  # The models change little with one more design among many, so samples come in growing batches.
_SIDE_PATIENCE = 0.25  # Of the patience, for a search under other limits.
_GAPS_SEARCHED = 10  # In a front.


def usual_patience(space: Space) -> int:
    return 16 + 8 * len(space.axes)


class Strategy:
    """Adds designs to `trials`. Without a `relaxation` it follows no gradients."""

    def __init__(self, trials: Trials, relaxation: Relaxation | None, seed: int) -> None:
        self._trials, self._rng = trials, np.random.default_rng(seed)
        self._descents = relaxation and MultiStart(trials, relaxation, self._rng)
        self._sampler = GpSampler(trials, self._rng)

    def search(self, goal: Goal, patience: int) -> None:
        """Find the best design, and then what each tight limit costs or, with two objectives, the rest of the front."""
        trials, objectives = self._trials, self._trials.study.objectives
        self.improve(goal, patience)
        if len(objectives) == 1:
            best = trials.best(goal)
            self._search_beyond_limits(goal, _SIDE_PATIENCE * patience)
            if trials.best(goal) != best:
                self.improve(goal, _SIDE_PATIENCE * patience)
        elif trials.scores(goal).has_feasible:
            self._search_front(goal, objectives[1], patience)

    def improve(self, goal: Goal, patience: int | float) -> None:
        """Sample and descend until `patience` designs in a row are no better, and no neighbour of the best is."""
        trials, space = self._trials, self._trials.space
        if not len(trials):
            trials.evaluate(space.latin_hypercube(len(space.axes) + 2, self._rng))
        best, wasted = trials.best(goal), 0.0
        while not trials.is_full:
            count, simulations = len(trials), trials.simulations
            if self._descents:
                self._descents.follow(goal, is_late=count >= _EARLY * len(space.axes) or wasted >= patience)
            if wasted < patience:
                trials.evaluate(self._sampler.sample(goal, 1 + int(min(count, 4 * wasted + 16)) // _BATCH_GROWTH))
            if len(trials) == count:
                trials.evaluate(space.neighbours(trials.points[trials.best(goal)]))
            if len(trials) == count:
                return
            scores = trials.scores(goal)
            if scores.beats(scores.best, best, _NOTICEABLE):
                best, wasted = scores.best, 0.0
            else:
                simulated = trials.simulations - simulations
                wasted += simulated + _INVALID_WEIGHT * (len(trials) - count - simulated)

    def _search_beyond_limits(self, goal: Goal, patience: float) -> None:
        """Loosen in turn each limit that is tight, or is known to keep a better design out."""
        for place, limit in enumerate(goal.limits):
            scores = self._trials.scores(goal)
            if limit.sets_rate or not scores.has_feasible:
                continue
            if scores.excess[scores.best, place] > -LOOSENING or looser_optimum(self._trials, goal, place):
                self.improve(goal.with_limit(place, limit.loosened(LOOSENING)), patience)

    def _search_front(self, goal: Goal, second: Objective, patience: int) -> None:
        """Find the front's other end. Then fill its widest gap in turn, by limiting `second` to a value inside it."""
        trials, other = self._trials, goal._replace(objective=second)
        self.improve(other, patience)
        searched: set[tuple[int, int]] = set()
        for _ in range(_GAPS_SEARCHED):
            front = pareto_trials(trials, goal.limits)
            steps = np.abs([np.diff(trials.scores(each).loss[front]) for each in (goal, other)])
            areas = (steps / steps.sum(axis=1, keepdims=True)).prod(axis=0) if len(front) > 1 else np.zeros(0)
            gaps = [(front[place], front[place + 1]) for place in np.argsort(-areas)]
            gap = next((each for each in gaps if each not in searched), None)
            if gap is None:
                return
            searched.add(gap)
            middle = float(trials.column(second.metric)[list(gap)].mean())
            between = Limit(second.metric, is_max=not second.maximize, value=middle)
            self.improve(goal._replace(limits=(*goal.limits, between)), _SIDE_PATIENCE * patience)


def looser_optimum(trials: Trials, goal: Goal, place: int) -> tuple[Limit, int] | None:
    """A looser form of the goal's limit number `place`, and the trial that is then the best, if it is a better one.

    The limit is `LOOSENING` looser if that helps, and otherwise at the nearest value that is known to.
    """
    limit, scores, without = goal.limits[place], trials.scores(goal), trials.scores(goal.with_limit(place, None))
    is_better = without.violation == 0
    if scores.has_feasible:
        is_better &= without.loss < without.loss[scores.best] - _NOTICEABLE
    if not is_better.any():
        return None
    looser, values = limit.loosened(LOOSENING), trials.column(limit.metric)[is_better]
    if not (scores.has_feasible and looser.holds(values).any()):
        looser = limit._replace(value=float(values.min() if limit.is_max else values.max()))
    return looser, trials.best(goal.with_limit(place, looser))


def pareto_trials(trials: Trials, limits: tuple[Limit, ...]) -> list[int]:
    """The feasible trials on the front of the study's two objectives, starting with the best in the first."""
    first, second = (trials.scores(Goal(objective, limits)) for objective in trials.study.objectives)
    order = first.order
    is_feasible = (first.violation + second.violation)[order] == 0
    losses = (np.where(is_feasible, scores.rounded_loss[order], np.nan) for scores in (first, second))
    return order[undominated(*losses)].tolist()
