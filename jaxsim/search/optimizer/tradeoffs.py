"""Searching again under other limits: what relaxing one is worth, and the front of two objectives."""

import copy

import numpy as np

from jaxsim.search.evaluator import Evaluator
from jaxsim.search.goals import Bound, Objective
from jaxsim.search.optimizer.answer import Design, design_at
from jaxsim.search.optimizer.goal import Goal, Limit
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.optimizer.strategy import NOTICEABLE, Strategy
from jaxsim.search.pareto import undominated
from jaxsim.serving.rate_search import TOLERANCE

RELAXATION = 0.1
_GAPS_SEARCHED = 10


def _with_limit(goal: Goal, place: int, *limits: Limit) -> Goal:
    return goal._replace(limits=(*goal.limits[:place], *limits, *goal.limits[place + 1 :]))


def search_beyond_limits(strategy: Strategy, goal: Goal, patience: float) -> None:
    """Relax in turn each limit that is tight, or is known to keep a better design out."""
    ledger = strategy.ledger
    for place, limit in enumerate(goal.limits):
        scores = ledger.scores(goal)
        excess = scores.excess[scores.order[0], place]
        if limit.sets_rate or scores.violation.min() > 0:
            continue
        if excess > -RELAXATION or relaxed_best(ledger, goal, place):
            strategy.improve(_with_limit(goal, place, limit.relaxed(RELAXATION)), patience)


def relaxed_best(ledger: Ledger, goal: Goal, place: int) -> tuple[float, Design] | None:
    """A looser value of one limit, and the design that is then the best, if it is better than the best is now.

    The value is `RELAXATION` looser if that helps, and else the nearest that is known to.
    """
    limit, scores = goal.limits[place], ledger.scores(goal)
    best, without = scores.order[0], ledger.scores(_with_limit(goal, place))
    is_feasible = scores.violation[best] == 0
    is_better = without.violation == 0
    if is_feasible and limit.sets_rate:
        return _at_a_looser_rate(ledger, goal, limit.relaxed(RELAXATION))
    if is_feasible:
        is_better &= without.loss < without.loss[best] - NOTICEABLE
    if not is_better.any():
        return None
    looser = limit.relaxed(RELAXATION)
    if not (is_feasible and looser.holds(ledger.column(limit.metric)[is_better]).any()):
        values = ledger.column(limit.metric)[is_better]
        looser = limit._replace(value=float(values.min() if limit.is_max else values.max()))
    return looser.value, design_at(ledger, ledger.best(_with_limit(goal, place, looser)))


def _at_a_looser_rate(ledger: Ledger, goal: Goal, looser: Limit) -> tuple[float, Design] | None:
    """The same design again, since every capacity that is known holds only for the limit as it was."""
    study, best = copy.copy(ledger.study), ledger.best(goal)
    bound = Bound(max=looser.value) if looser.is_max else Bound(min=looser.value)
    study.constraints = study.constraints | {str(looser.metric): bound}
    again = Ledger(Evaluator(study), ledger.space)
    again.evaluate([ledger.points[best]])
    both = goal._replace(limits=()).scores(lambda metric: np.append(ledger.column(metric)[best], again.column(metric)))
    return (looser.value, design_at(again, 0)) if both.beats(1, 0, TOLERANCE) else None


def front(ledger: Ledger, limits: tuple[Limit, ...]) -> list[int]:
    """Of the designs simulated, from the best in the first objective to the best in the second."""
    first, second = (ledger.scores(Goal(objective, limits)) for objective in ledger.study.objectives)
    order = first.order
    is_feasible = (first.violation + second.violation)[order] == 0
    losses = (np.where(is_feasible, np.round(scores.loss[order], 10), np.nan) for scores in (first, second))
    return order[undominated(*losses)].tolist()


def search_front(strategy: Strategy, goal: Goal, second: Objective, patience: float) -> None:
    """After both ends, fill the widest gap in turn, by holding the second objective to a value inside it."""
    ledger, other = strategy.ledger, goal._replace(objective=second)
    strategy.improve(other, patience)
    searched: set[tuple[int, int]] = set()
    for _ in range(_GAPS_SEARCHED):
        members = front(ledger, goal.limits)
        steps = np.abs([np.diff(ledger.scores(each).loss[members]) for each in (goal, other)])
        areas = (steps / steps.sum(axis=1, keepdims=True)).prod(axis=0) if len(members) > 1 else np.zeros(0)
        gaps = [(members[place], members[place + 1]) for place in np.argsort(-areas)]
        gap = next((each for each in gaps if each not in searched), None)
        if gap is None:
            return
        searched.add(gap)
        between = Limit(second.metric, not second.maximize, float(ledger.column(second.metric)[list(gap)].mean()))
        strategy.improve(goal._replace(limits=(*goal.limits, between)), patience / 4)
