"""Choosing what to simulate next: the designs most expected to improve on the best, and to keep every limit."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.special import erfcx, log_ndtr, ndtr

from jaxsim.search.optimizer.goal import Goal, Scores
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.optimizer.space import Point, Points
from jaxsim.search.optimizer.surrogate import Surrogate, Values

_LISTED_WHOLE = 1500  # A space this small is scored whole.
_RANDOM, _MUTANTS, _REFINEMENTS = 150, 300, 2
_MOST_ROWS = 256
_WORTHWHILE = 0.004  # Chasing smaller gains would keep the search from looking elsewhere.
_MOST_LOSS = 3.0  # How much worse than the best a design is stops mattering here.


class Proposer:
    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        self.ledger, self.space, self.rng = ledger, ledger.space, rng
        self._surrogates: dict[object, Surrogate] = {}

    def __call__(self, goal: Goal, count: int) -> list[Point]:
        scores, seen = self.ledger.scores(goal), np.array(self.ledger.points)
        if np.isfinite(scores.violation).sum() < 3:
            return self.ledger.unseen(self.space.spread(8 * count + 32, self.rng))[: 4 * count]
        target, limits = self._fitted(goal, scores, seen)
        has_feasible = scores.violation.min() == 0

        def promise(points: Points) -> Values:
            x = self.space.features(points)
            total = _log_expected_improvement(*target.predict(x)) if has_feasible else np.zeros(len(x))
            for limit in limits:
                mean, deviation = limit.predict(x)
                total += log_ndtr(-mean / deviation)
            return total

        points, slo_limits = self._candidates(promise, seen[scores.order])
        return self._varied(points, slo_limits, [target, *limits], count)

    def _fitted(self, goal: Goal, scores: Scores, seen: Points) -> tuple[Surrogate, list[Surrogate]]:
        """Models of the loss above the best's, and of each excess. Being invalid counts as one more excess."""
        order, is_valid = scores.order, np.isfinite(scores.violation)
        x = self.space.features(seen)

        def fitted(key: object, values: Values, rows: np.ndarray) -> Surrogate:
            if len(rows) > _MOST_ROWS:  # The best, and the latest of the rest.
                rows = np.append(rows[: _MOST_ROWS // 4], np.sort(rows[_MOST_ROWS // 4 :])[-3 * _MOST_ROWS // 4 :])
            surrogate = self._surrogates.setdefault(key, Surrogate(x.shape[1]))
            surrogate.fit(x[rows], values[rows], len(seen))
            return surrogate

        valid = order[is_valid[order]]
        target = fitted(
            goal.objective, np.minimum(scores.loss - scores.loss[order[0]] + _WORTHWHILE, _MOST_LOSS), valid
        )
        limits = [
            fitted(limit[:2], np.arcsinh(excess), valid)
            for limit, excess in zip(goal.limits, scores.excess.T, strict=True)
        ]
        return target, limits if is_valid.all() else [*limits, fitted("invalid", 1 - 2.0 * is_valid, order)]

    def _candidates(self, promise: Callable[[Points], Values], ranked: Points) -> tuple[Points, Values]:
        space, rng = self.space, self.rng

        def unseen(points: Points) -> Points:
            return np.array(self.ledger.unseen(points), int).reshape(-1, len(space.axes))

        def mutants(parents: Points) -> Points:
            return space.mutated(parents[np.minimum(rng.geometric(0.25, _MUTANTS), len(parents)) - 1], rng)

        if space.size <= _LISTED_WHOLE:
            points = unseen(space.everything())
            return points, promise(points)
        points = unseen(np.vstack([space.spread(_RANDOM, rng), mutants(ranked)]))
        slo_limits = promise(points)
        for _ in range(_REFINEMENTS * bool(len(points))):
            more = unseen(mutants(points[np.argsort(-slo_limits)]))
            points, slo_limits = np.vstack([points, more]), np.append(slo_limits, promise(more))
        return points, slo_limits

    def _varied(self, points: Points, slo_limits: Values, models: list[Surrogate], count: int) -> list[Point]:
        """Once a design is taken, those that every model finds alike promise less."""
        taken, x = [], self.space.features(points)
        for _ in range(min(count, len(points))):
            best = int(np.argmax(slo_limits))
            taken.append(tuple(points[best].tolist()))
            alike = np.min([model.correlation(x, x[best : best + 1])[:, 0] for model in models], axis=0)
            slo_limits = slo_limits + np.log(np.maximum(1 - alike, 1e-300)) / 2
        return taken


def _log_expected_improvement(mean: Values, deviation: Values) -> Float[np.ndarray, " n"]:
    """Below 0. The scaled error function keeps it finite far into the tail."""
    z = np.maximum(-mean / deviation, -1e4)
    near, far = np.maximum(z, -1), np.minimum(z, -1)
    log_density = -(z**2) / 2 - math.log(2 * math.pi) / 2
    body = np.log(near * ndtr(near) + np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi))
    tail = log_density + np.log1p(far * math.sqrt(math.pi / 2) * erfcx(-far / math.sqrt(2)))
    return np.log(deviation) + np.where(z > -1, body, tail)
