"""The search: a spread of designs, then proposals and descents until they stop helping, then the best's neighbours."""

import numpy as np

from jaxsim.search.optimizer.descent import Relaxation
from jaxsim.search.optimizer.goal import Goal
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.optimizer.proposals import Proposer
from jaxsim.search.optimizer.starts import Descents

NOTICEABLE = 1e-3  # A smaller improvement is kept, but does not prolong the search.
_EARLY = 4  # Designs for each variable, in which the proposals alone gain fastest.
_INVALID_WEIGHT = 0.25  # Of a simulation, in the patience.
_BATCH_GROWTH = 32  # The models change little with one more design among many, so proposals come in growing batches.


class Strategy:
    def __init__(self, ledger: Ledger, relaxation: Relaxation | None, seed: int) -> None:
        self.ledger, self._rng = ledger, np.random.default_rng(seed)
        self._descents = relaxation and Descents(ledger, relaxation, self._rng)
        self._propose = Proposer(ledger, self._rng)

    def improve(self, goal: Goal, patience: float) -> None:
        """Until `patience` designs in a row are no better, and no neighbour of the best is."""
        ledger, space = self.ledger, self.ledger.space
        if not len(ledger):
            ledger.evaluate(space.spread(len(space.axes) + 2, self._rng))
        best, wasted = ledger.best(goal), 0.0
        while not ledger.is_full:
            count, simulations = len(ledger), ledger.simulations
            if self._descents:
                self._descents.follow(goal, is_late=count >= _EARLY * len(space.axes) or wasted >= patience)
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
