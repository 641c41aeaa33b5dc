"""The search: a spread of designs, then proposals and descents until they stop helping, then the best's neighbours."""

import numpy as np

from jaxsim.search.optimizer.descent import Relaxation, descend
from jaxsim.search.optimizer.goal import Goal, Scores
from jaxsim.search.optimizer.ledger import Ledger, measured
from jaxsim.search.optimizer.proposals import Proposer

NOTICEABLE = 1e-3  # A smaller improvement is kept, but does not prolong the search.
_NEAR = 0.03  # With its own best layout, a design this far behind may yet be ahead.
_INVALID_WEIGHT = 0.25  # Of a simulation, in the patience.
_BATCH_GROWTH = 16  # The models change little with one more design among many, so proposals come in growing batches.


class Strategy:
    def __init__(self, ledger: Ledger, relaxation: Relaxation | None, seed: int) -> None:
        self.ledger, self._relaxation, self._rng = ledger, relaxation, np.random.default_rng(seed)
        self._propose = Proposer(ledger, self._rng)
        self._best_starts: dict[Goal, int] = {}
        self._descended_cells: set[tuple[object, ...]] = set()  # A goal, and the variables that a descent leaves open.

    def improve(self, goal: Goal, patience: float) -> None:
        """Until `patience` designs in a row are no better, and no neighbour of the best is."""
        ledger, space = self.ledger, self.ledger.space
        if not len(ledger):
            ledger.evaluate(space.spread(len(space.axes) + 2, self._rng))
        best, wasted = ledger.best(goal), 0.0
        while not ledger.is_full:
            count, simulations = len(ledger), ledger.simulations
            self._follow_gradients(goal)
            if wasted < patience:
                ledger.evaluate(self._propose(goal, 1 + int(min(count, 4 * wasted + 16)) // _BATCH_GROWTH))
            if len(ledger) == count:
                ledger.evaluate(space.neighbours(ledger.points[ledger.best(goal)]))
            if len(ledger) == count:
                return
            scores = ledger.scores(goal)
            if scores.beats(scores.order[0], best, NOTICEABLE):
                best, wasted = int(scores.order[0]), 0.0
            else:
                simulated = ledger.simulations - simulations
                wasted += simulated + _INVALID_WEIGHT * (len(ledger) - count - simulated)

    def _follow_gradients(self, goal: Goal) -> None:
        """From each new best design, and from promising ones that no descent so far could have reached."""
        ledger = self.ledger
        while self._relaxation and not ledger.is_full:
            scores = ledger.scores(goal)
            start = self._next_start(self._relaxation, goal, scores)
            if start is None:
                return
            point, end = descend(ledger, goal, start, self._relaxation, self._rng)
            both = goal.scores(lambda metric, end=end: np.append(ledger.column(metric), measured(metric, end)))
            if both.beats(len(ledger), scores.order[0], -_NEAR):
                ledger.evaluate([point])

    def _next_start(self, relaxation: Relaxation, goal: Goal, scores: Scores) -> int | None:
        best, earlier = int(scores.order[0]), self._best_starts.get(goal)
        if np.isinf(scores.violation[best]):
            return None
        cells = [(goal, *cell) for cell in np.delete(self.ledger.points, relaxation.covered, axis=1).tolist()]
        if earlier is None or scores.beats(best, earlier, NOTICEABLE):
            start = self._best_starts[goal] = best
        else:
            behind = np.maximum(scores.loss - scores.loss[best], 0) + scores.violation - scores.violation[best]
            rows = (int(row) for row in np.argsort(behind) if behind[row] < relaxation.handicap)
            start = next((row for row in rows if cells[row] not in self._descended_cells), -1)
        self._descended_cells.add(cells[start] if start >= 0 else ())
        return start if start >= 0 else None
