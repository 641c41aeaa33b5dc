"""What a study asks of its designs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxsim.errors import InputError
from jaxsim.search.settings import Setting, checked_value, is_list


class Objective(NamedTuple):
    metric: str | Callable[..., Any]  # From Python, a function of the result.
    maximize: bool


class Bound(NamedTuple):
    """Both ends are allowed."""

    min: float = -math.inf
    max: float = math.inf


def _metric(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def objectives_of(maximize: Any, minimize: Any) -> tuple[Objective, ...]:
    objectives = []
    for metrics, is_maximized in (maximize, True), (minimize, False):
        for metric in metrics if is_list(metrics) else [] if metrics is None else [metrics]:
            if not isinstance(metric, str) and not callable(metric):
                raise InputError(f'{metric!r:.60} is not a metric. Name one, such as maximize = "request_goodput".')
            objectives.append(Objective(_metric(metric) if isinstance(metric, str) else metric, is_maximized))
    if len(objectives) > 2:
        raise InputError("Give one objective, or two for a Pareto front. Make the others constraints.")
    return tuple(objectives)


def constraints_of(constraints: Any) -> dict[str, Bound]:
    example = "such as p99_ttft_ms = { max = 500 }"
    if not isinstance(constraints, Mapping):
        raise InputError(f"constraints must be a table of metrics with their bounds, {example}.")
    bounds = {}
    for metric, ends in constraints.items():
        ends = ends._asdict() if isinstance(ends, Bound) else ends
        if not isinstance(ends, Mapping) or not ends or not ends.keys() <= {"min", "max"}:
            raise InputError(
                f"The constraint on {metric} is {ends!r:.60}; give its min, its max or both, {example}. "
                "Settings go above the [constraints] line."
            )
        bound = Bound(**{end: checked_value(f"{metric}.{end}", Setting(float), ends[end]) for end in ends})
        if bound.min > bound.max or _metric(metric) in bounds:
            raise InputError(f"Give one constraint on {metric}, with its min at most its max.")
        bounds[_metric(metric)] = bound
    return bounds
