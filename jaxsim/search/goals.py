"""What a study asks of its designs: objectives and constraints."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from jaxsim.errors import InputError
from jaxsim.search.settings import checked_value, is_list
from jaxsim.settings import Setting

_BoundTable = Annotated[dict[Literal["min", "max"], Any], msgspec.Meta(min_length=1)]
_EXAMPLE = "such as p99_ttft_ms = { max = 500 }"


class Objective(NamedTuple):
    """A metric to maximize or minimize.

    Attributes:
        metric: Its name or, from Python, a function of the result.
        maximize: Whether more is better.
    """

    metric: str | Callable[..., Any]
    maximize: bool


class Bound(NamedTuple):
    """The values that a constraint allows, in its metric's unit. Both ends are allowed.

    Attributes:
        min: The lowest. By default there is no limit.
        max: The highest. By default there is no limit.
    """

    min: float = -math.inf
    max: float = math.inf


def objectives_of(maximize: Any, minimize: Any) -> tuple[Objective, ...]:
    """Read a study's `maximize` and `minimize`, each of which is None, a metric or a list of metrics."""
    objectives = []
    for metrics, is_maximized in (maximize, True), (minimize, False):
        if metrics is None:
            continue
        for metric in metrics if is_list(metrics) else [metrics]:
            if not isinstance(metric, str) and not callable(metric):
                raise InputError(f'{metric!r:.60} is not a metric. Name one, such as maximize = "request_goodput".')
            objectives.append(Objective(_metric_name(metric) if isinstance(metric, str) else metric, is_maximized))
    if len(objectives) > 2:
        raise InputError("Give one objective, or two for a Pareto front. Make the others constraints.")
    return tuple(objectives)


def constraints_of(constraints: Any) -> dict[str, Bound]:
    """Read a study's `constraints`, which map metrics to a `Bound` or to a table with `min`, `max` or both."""
    if not isinstance(constraints, Mapping):
        raise InputError(f"constraints must be a table of metrics with their bounds, {_EXAMPLE}.")
    bounds = {}
    for metric, ends in constraints.items():
        bound = _bound(metric, ends._asdict() if isinstance(ends, Bound) else ends)
        if bound.min > bound.max or _metric_name(metric) in bounds:
            raise InputError(f"Give one constraint on {metric}, with its min at most its max.")
        bounds[_metric_name(metric)] = bound
    return bounds


def _bound(metric: str, table: Any) -> Bound:
    try:
        ends = msgspec.convert(table, _BoundTable)
    except msgspec.ValidationError:
        raise InputError(
            f"The constraint on {metric} is {table!r:.60}; give its min, its max or both, {_EXAMPLE}. "
            "Settings go above the [constraints] line."
        ) from None
    return Bound(**{end: checked_value(f"{metric}.{end}", Setting(end, (float,)), ends[end]) for end in ends})


def _metric_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")
