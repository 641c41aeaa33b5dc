"""Where descents start, and which of their ends are simulated."""

import numpy as np

from jaxsim.search.optimizer.descent import Relaxation, descend
from jaxsim.search.optimizer.goal import Goal, Scores
from jaxsim.search.optimizer.ledger import Ledger, measured
from jaxsim.search.optimizer.space import Point

_WORTH_AGAIN = 0.004  # The gain after which the best design is descended from once more.
_PROMISING = 0.4  # How far behind the best, in log loss and violation, a design is worth a cheap descent.
_NEAR = 0.03  # With its own best layout, a design this far behind may yet be ahead.


class Descents:
    """A cell is the designs that agree in every variable that a descent leaves open.

    The best design of another cell often lies along a narrow ridge, such as twice the rate on twice the GPUs.
    Surrogates are slow to find that, and gradients quick.
    """

    def __init__(self, ledger: Ledger, relaxation: Relaxation, rng: np.random.Generator) -> None:
        self._ledger, self._relaxation, self._rng = ledger, relaxation, rng
        self._open = [place for place in range(len(ledger.space.axes)) if place not in relaxation.covered]
        self._best_starts: dict[Goal, int] = {}
        self._cells: set[Point] = set()

    def follow(self, goal: Goal, is_late: bool) -> None:
        """Descents that cost more than a simulation wait until the proposals have found a good region."""
        ledger, is_cheap = self._ledger, self._relaxation.is_cheap
        while (is_cheap or is_late) and not ledger.is_full:
            start = self._next_start(goal, is_late)
            if start is None:
                return
            self._cells.add(self._cell(ledger.points[start]))
            point, end = descend(ledger, goal, start, self._relaxation, self._rng)
            both = goal.scores(lambda metric, end=end: np.append(ledger.column(metric), measured(metric, end)))  # type: ignore[misc]
            if not is_cheap or both.beats(len(ledger), ledger.best(goal), -_NEAR):
                ledger.evaluate([point])

    def _cell(self, point: Point) -> Point:
        return tuple(point[place] for place in self._open)

    def _next_start(self, goal: Goal, is_late: bool) -> int | None:
        scores, earlier = self._ledger.scores(goal), self._best_starts.get(goal)
        best = int(scores.order[0])
        if np.isinf(scores.violation[best]):
            return None
        if earlier is None or scores.beats(best, earlier, _WORTH_AGAIN):
            self._best_starts[goal] = best
            return best
        start = self._promising(scores, best) if self._relaxation.is_cheap else None
        return self._next_door(best) if start is None and is_late else start

    def _promising(self, scores: Scores, best: int) -> int | None:
        behind = np.maximum(scores.loss - scores.loss[best], 0) + scores.violation - scores.violation[best]
        rows = (int(row) for row in np.argsort(behind) if behind[row] < _PROMISING)
        return next((row for row in rows if self._cell(self._ledger.points[row]) not in self._cells), None)

    def _next_door(self, best: int) -> int | None:
        """The best design's neighbour in a cell that has had no descent."""
        ledger = self._ledger
        for point in ledger.space.neighbours(ledger.points[best]):
            if self._cell(point) not in self._cells:
                self._cells.add(self._cell(point))
                ledger.evaluate([point])
                if point in ledger.points and not ledger.rows[ledger.points.index(point)]["reason"]:
                    return ledger.points.index(point)
        return None
