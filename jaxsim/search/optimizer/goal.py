"""What is sought, as scores: each is a log ratio, and lower is better."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsim.search.goals import Objective

Metric = str | Callable[..., Any]
Column = Callable[[Metric], Float[np.ndarray, " n"]]  # A metric's values, for some designs.
_LEAST_MISSES = 0.002  # Added to the share of requests that miss an SLO, so that it has a log.


class Limit(NamedTuple):
    metric: Metric
    is_max: bool
    value: float
    sets_rate: bool = False  # At its capacity, a design is just within this limit, or else no rate will do.

    def holds(self, values: Any) -> Any:
        return values <= self.value if self.is_max else values >= self.value

    def excess(self, values: Any) -> Any:
        """Positive where the limit is broken. An attainment is judged by the share that misses."""
        if self.metric == "slo_attainment" and not self.is_max and self.value <= 1:
            return np.log((1 - values + _LEAST_MISSES) / (1 - self.value + _LEAST_MISSES))
        above = np.log(np.maximum(values / self.value, 1e-9)) if self.value > 0 else np.arcsinh(values - self.value)
        return above if self.is_max else -above

    def relaxed(self, share: float) -> "Limit":
        if self.metric == "slo_attainment" and not self.is_max:
            return self._replace(value=self.value - share * (1 - self.value))
        return self._replace(value=self.value + (share if self.is_max else -share) * abs(self.value))


class Scores(NamedTuple):
    """NaN for an invalid design."""

    loss: Float[np.ndarray, " n"]
    excess: Float[np.ndarray, "n limits"]
    violation: Float[np.ndarray, " n"]  # 0 if every limit holds, and infinite if the design is invalid.

    @property
    def order(self) -> np.ndarray:
        """The best first. Of equally good designs, the one furthest from its nearest limit comes first."""
        tightest = self.excess.max(axis=1, initial=-math.inf)
        return np.lexsort((tightest, np.round(self.loss, 10), self.violation))

    def beats(self, one: int, other: int, margin: float) -> bool:
        if self.violation[other] > 0:
            return bool(self.violation[one] < self.violation[other] * (1 - 10 * margin))
        return bool(self.violation[one] == 0 and self.loss[one] < self.loss[other] - margin)


class Goal(NamedTuple):
    objective: Objective
    limits: tuple[Limit, ...]

    def scores(self, column: Column) -> Scores:
        values = column(self.objective.metric)
        excess, violation = np.empty((len(values), len(self.limits))), np.zeros(len(values))
        for place, limit in enumerate(self.limits):
            measured = column(limit.metric)
            holds = limit.holds(measured)
            excess[:, place] = np.where(holds & limit.sets_rate, -1, limit.excess(measured))
            violation += np.where(holds, 0, np.maximum(excess[:, place], 1e-12))
        is_valid = np.isfinite(values) & np.isfinite(violation)
        loss = _logarithmic(np.where(is_valid, values, np.nan))
        return Scores(-loss if self.objective.maximize else loss, excess, np.where(is_valid, violation, math.inf))


def _logarithmic(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Zero counts as half the least that is above it. Where some are negative, the scale is linear about 0."""
    sizes = np.abs(values[np.abs(values) > 0])
    if not len(sizes):
        return values
    return np.arcsinh(values / np.median(sizes)) if (values < 0).any() else np.log(np.maximum(values, sizes.min() / 2))
