"""Gradient descent on a relaxation of the metrics, and choosing the trials from which to start it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsim.search.optimizer.goal import Goal, Metric, MetricValues, Scores
from jaxsim.search.optimizer.space import Point, Points
from jaxsim.search.optimizer.trials import Trial, Trials

# A lane is one of the descents that run side by side.
Lanes = Float[np.ndarray, "lanes axes"]

_FIRST_RADIUS, _MOST_RADIUS, _LEAST_RADIUS = 0.12, 0.3, 0.004  # Of the trust region, as shares of a variable's range.
_GROWTH, _SHRINKAGE = 1.2, 0.5  # Of a variable's radius, as it keeps its direction or turns back.
_GAIN = 4.0  # A variable moves its whole radius once its gain and its penalty differ by a quarter of their sum.
_MARGIN = 1e-3  # Inside each limit, which rounding would otherwise cross half the time.
_NUDGE = 1e-5
_FIRST_LOG_STEP, _HALVINGS = 6, 14  # Of the bisection for a Lagrange multiplier.

_WORTH_AGAIN = 0.004  # The gain after which the best design is descended from once more.
_PROMISING = 0.4  # How far behind the best, in log loss and violation, a design is worth a cheap descent.
_NEAR = 0.03  # With its own best layout, a design this far behind may yet be ahead.


class Linearization(NamedTuple):
    """Metrics by name, and their slopes in the differentiated variables' own units."""

    values: dict[str, Float[np.ndarray, " lanes"]]
    slopes: dict[str, Float[np.ndarray, "lanes axes"]]


class Relaxation(ABC):
    """The metrics near a simulated design, as a differentiable function of some of its variables."""

    lanes: int
    steps: int
    is_cheap: bool  # Whether a whole descent costs about as little as one simulation.
    varied: list[int]  # The axes on which lanes may differ,
    differentiated: list[int]  # those of them that have slopes,
    settled: list[int]  # and those that one descent settles, wherever on them it starts.

    @abstractmethod
    def around(self, start: int) -> Callable[[Points], Linearization | None]:
        """The function near the trial `start`. It gives None where no design can be built."""


def descend(
    trials: Trials, goal: Goal, start: int, relaxation: Relaxation, rng: np.random.Generator
) -> tuple[Point, Trial]:
    """The best point that any lane visits, with the metrics that the relaxation predicts there.

    The first lane starts at the trial `start`, and the others at variations of it. Each step solves the linearised
    problem, in a trust region that halves along a variable whenever that turns back.
    """
    space, places, parent = trials.space, relaxation.differentiated, trials.trial(start)
    axes = [space.axes[place] for place in places]
    points = np.tile(trials.points[start], (relaxation.lanes, 1))
    if relaxation.lanes > 1:
        points[1:, relaxation.varied] = space.subspace(relaxation.varied).mutated(points[1:, relaxation.varied], rng)
    position = np.array([axis.positions[points[:, place]] for axis, place in zip(axes, places, strict=True)])
    position = position.T.reshape(len(points), len(axes))
    radius, move = np.full(position.shape, _FIRST_RADIUS), np.zeros(position.shape)
    linearize = relaxation.around(start)
    visited_points, visited_values = [], []
    for _ in range(relaxation.steps if places else 1):
        linearization = linearize(points)
        if linearization is None:
            break
        values, slopes = linearization
        trials.gradients += 1
        values |= {axis.name: axis.numbers[points[:, n]] for n, axis in enumerate(space.axes) if axis.is_ordered}
        slopes |= {axis.name: np.eye(len(axes))[n] for n, axis in enumerate(axes)}
        visited_points.append(points.copy())
        visited_values.append(values)
        if not places or radius.max() < _LEAST_RADIUS:
            break
        per_position = np.array([axis.per_position(values[axis.name]) for axis in axes]).T
        # An objective may be any Python function of the metrics, so its slopes in them are finite differences.
        scores = goal.scores(_predicted(parent, _nudged(values, slopes, _NUDGE * per_position)))
        rows = np.column_stack([scores.loss, scores.excess]).reshape(1 + len(axes), len(points), -1)
        jacobian = np.nan_to_num((rows[1:] - rows[0]) / _NUDGE).transpose(2, 1, 0)
        earlier, move = move, _step(jacobian, np.nan_to_num(rows[0, :, 1:].T) + _MARGIN, position, radius)
        change = np.where(move * earlier > 0, _GROWTH, _SHRINKAGE if earlier.any() else 1)
        radius = np.minimum(radius * change, _MOST_RADIUS)
        position += move
        for place, axis, along in zip(places, axes, position.T, strict=True):
            points[:, place] = axis.nearest(along)

    if not visited_points:
        return trials.points[start], parent
    values = {name: np.concatenate([each[name] for each in visited_values]) for name in visited_values[0]}
    best = goal.scores(_predicted(parent, values)).best
    point = tuple(np.vstack(visited_points)[best].tolist())
    return point, parent.with_values({name: each[best] for name, each in values.items()})


def _nudged(values: dict[str, np.ndarray], slopes: dict[str, np.ndarray], nudges: Lanes) -> dict[str, np.ndarray]:
    """The values, and then the values after a nudge along each axis in turn."""
    return {
        name: np.append(value, value + (slopes.get(name, 0.0) * nudges).T).astype(float)
        for name, value in values.items()
    }


def _predicted(parent: Trial, values: dict[str, np.ndarray]) -> MetricValues:
    """The predicted metrics, for `Goal.scores`. One that the relaxation lacks keeps the parent's value."""
    count = len(next(iter(values.values())))

    def column(metric: Metric) -> np.ndarray:
        if isinstance(metric, str):
            return values[metric] if metric in values else np.full(count, float(parent[metric]))
        rows = np.array(list(values.values())).T.tolist()
        return np.array([parent.with_values(dict(zip(values, row, strict=True))).value_of(metric) for row in rows])

    return column


def _step(
    jacobian: Float[np.ndarray, "scores lanes axes"],
    excess: Float[np.ndarray, "limits lanes"],
    position: Lanes,
    radius: Lanes,
) -> Lanes:
    """Give each limit the least Lagrange multiplier at which the step keeps it, and move by each net gain."""
    low, high = np.maximum(-radius, -position), np.minimum(radius, 1 - position)
    multipliers = np.zeros((len(jacobian), len(position), 1))
    multipliers[0] = 1  # The objective's.

    def move_at(net: Lanes, gross: Lanes) -> Lanes:
        return np.minimum(np.maximum(-_GAIN * radius * net / gross, low), high)

    sizes = np.abs(jacobian) + 1e-12
    passes = min(len(excess), 2)  # With several limits, each multiplier is found again once the others are known.
    for _, limit in itertools.product(range(passes), range(1, len(jacobian))):
        multipliers[limit] = 0
        net, gross = (multipliers * jacobian).sum(axis=0), (multipliers * sizes).sum(axis=0)
        log_multiplier = np.zeros((len(position), 1))
        for halving in range(_HALVINGS):
            multiplier = np.exp(log_multiplier)
            change = jacobian[limit] * move_at(net + multiplier * jacobian[limit], gross + multiplier * sizes[limit])
            is_broken = excess[limit - 1, :, None] + change.sum(axis=1, keepdims=True) > 0
            log_multiplier += np.where(is_broken, 1, -1) * math.ldexp(_FIRST_LOG_STEP, -halving)
        multipliers[limit] = np.exp(log_multiplier)
    return move_at((multipliers * jacobian).sum(axis=0), (multipliers * sizes).sum(axis=0))


class MultiStart:
    """Chooses the trials from which descents start, and which of their ends are simulated.

    A cell is the designs that agree in every variable that a descent leaves open. The best design of another cell often
    lies along a narrow ridge, such as twice the rate on twice the GPUs. The sampler is slow to find that, and gradients
    are quick.
    """

    def __init__(self, trials: Trials, relaxation: Relaxation, rng: np.random.Generator) -> None:
        self._trials, self._relaxation, self._rng = trials, relaxation, rng
        self._open = [place for place in range(len(trials.space.axes)) if place not in relaxation.settled]
        self._best_starts: dict[Goal, int] = {}
        self._cells: set[Point] = set()

    def follow(self, goal: Goal, is_late: bool) -> None:
        """Descend from each start that is worth it. Costly descents wait until the search `is_late`."""
        trials, is_cheap = self._trials, self._relaxation.is_cheap
        while (is_cheap or is_late) and not trials.is_full:
            start = self._next_start(goal, is_late)
            if start is None:
                return
            self._cells.add(self._cell(trials.points[start]))
            point, end = descend(trials, goal, start, self._relaxation, self._rng)
            both = goal.scores(lambda metric, end=end: np.append(trials.column(metric), end.value_of(metric)))  # type: ignore[misc]
            if not is_cheap or both.beats(len(trials), trials.best(goal), -_NEAR):
                trials.evaluate([point])

    def _cell(self, point: Point) -> Point:
        return tuple(point[place] for place in self._open)

    def _next_start(self, goal: Goal, is_late: bool) -> int | None:
        scores, earlier = self._trials.scores(goal), self._best_starts.get(goal)
        best = scores.best
        if np.isinf(scores.violation[best]):
            return None
        if earlier is None or scores.beats(best, earlier, _WORTH_AGAIN):
            self._best_starts[goal] = best
            return best
        start = self._promising(scores, best) if self._relaxation.is_cheap else None
        return self._neighbouring(best) if start is None and is_late else start

    def _promising(self, scores: Scores, best: int) -> int | None:
        """The trial nearest to the best in score, of those in a cell that has had no descent."""
        behind = np.maximum(scores.loss - scores.loss[best], 0) + scores.violation - scores.violation[best]
        rows = (int(row) for row in np.argsort(behind) if behind[row] < _PROMISING)
        return next((row for row in rows if self._cell(self._trials.points[row]) not in self._cells), None)

    def _neighbouring(self, best: int) -> int | None:
        """The best design's neighbour in a cell that has had no descent."""
        trials = self._trials
        for point in trials.space.neighbours(trials.points[best]):
            if self._cell(point) not in self._cells:
                self._cells.add(self._cell(point))
                trials.evaluate([point])
                if point in trials.points and not trials.rows[trials.points.index(point)]["reason"]:
                    return trials.points.index(point)
        return None
