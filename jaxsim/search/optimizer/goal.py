"""A search's objective and limits, and the scores by which it compares designs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsim.errors import InputError
from jaxsim.search.goals import Objective
from jaxsim.search.serving_evaluator import is_at_capacity, rate_limits
from jaxsim.search.study import Study

Metric = str | Callable[..., Any]
MetricValues = Callable[[Metric], Float[np.ndarray, " n"]]  # Gives a metric of each of some designs.
_LEAST_MISSES = 0.002  # Added to the share of requests that miss an SLO, so that it has a log.
_LOSS_DIGITS = 10  # Losses that agree to this many decimals are equal.


class Limit(NamedTuple):
    """One end of a constraint."""

    metric: Metric
    is_max: bool
    value: float
    sets_rate: bool = False  # At its capacity, a design is just within this limit, or else no rate will do.

    def holds(self, values: Any) -> Any:
        return values <= self.value if self.is_max else values >= self.value

    def excess(self, values: Any) -> Any:
        """The log ratio by which the limit is broken, if positive. An attainment is judged by the share that misses."""
        if self.metric == "slo_attainment" and not self.is_max and self.value <= 1:
            return np.log((1 - values + _LEAST_MISSES) / (1 - self.value + _LEAST_MISSES))
        above = np.log(np.maximum(values / self.value, 1e-9)) if self.value > 0 else np.arcsinh(values - self.value)
        return above if self.is_max else -above

    def loosened(self, share: float) -> "Limit":
        """The limit moved outward by this share of its value or, for an attainment, of the share that may miss."""
        if self.metric == "slo_attainment" and not self.is_max:
            return self._replace(value=self.value - share * (1 - self.value))
        return self._replace(value=self.value + (share if self.is_max else -share) * abs(self.value))


class Scores(NamedTuple):
    """How good some designs are. Each score is a log ratio, lower is better, and an invalid design has NaN."""

    loss: Float[np.ndarray, " n"]
    excess: Float[np.ndarray, "n limits"]
    violation: Float[np.ndarray, " n"]  # 0 if every limit holds, and infinite if the design is invalid.

    @property
    def rounded_loss(self) -> Float[np.ndarray, " n"]:
        return np.round(self.loss, _LOSS_DIGITS)

    @property
    def has_feasible(self) -> bool:
        return bool(self.violation.min() == 0)

    @property
    def best(self) -> int:
        return int(self.order[0])

    @property
    def order(self) -> np.ndarray:
        """The best first. Of equally good designs, the one furthest from its nearest limit comes first."""
        tightest = self.excess.max(axis=1, initial=-math.inf)
        return np.lexsort((tightest, self.rounded_loss, self.violation))

    def beats(self, one: int, other: int, margin: float) -> bool:
        """Whether design `one` is better than `other` by `margin` in its loss, or ten times that in its violation."""
        if self.violation[other] > 0:
            return bool(self.violation[one] < self.violation[other] * (1 - 10 * margin))
        return bool(self.violation[one] == 0 and self.loss[one] < self.loss[other] - margin)


class Goal(NamedTuple):
    """One objective, to be optimised within some limits."""

    objective: Objective
    limits: tuple[Limit, ...]

    def with_limit(self, place: int, limit: Limit | None) -> "Goal":
        """The same goal with its limit number `place` replaced, or dropped if `limit` is None."""
        new = () if limit is None else (limit,)
        return self._replace(limits=(*self.limits[:place], *new, *self.limits[place + 1 :]))

    def scores(self, column: MetricValues) -> Scores:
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


def goal_of(study: Study) -> Goal:
    """The study's first objective, within all its constraints."""
    if not study.objectives:
        where = f"{study.source}: " if study.source else ""
        raise InputError(
            f'{where}The study has no objective. Add one, such as minimize = "usd_per_hour" or "iteration_s".'
        )
    of_the_rate = rate_limits(study) if is_at_capacity(study) else {}
    limits = [
        Limit(name, is_max, value, sets_rate=of_the_rate.get(name) == value)
        for name, bound in study.constraints.items()
        for is_max, value in ((False, bound.min), (True, bound.max))
        if math.isfinite(value)
    ]
    return Goal(study.objectives[0], tuple(limits))


def _logarithmic(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The logs. Zero counts as half the least positive value; if some are negative, the scale is linear about 0."""
    sizes = np.abs(values[np.abs(values) > 0])
    if not len(sizes):
        return values
    return np.arcsinh(values / np.median(sizes)) if (values < 0).any() else np.log(np.maximum(values, sizes.min() / 2))
