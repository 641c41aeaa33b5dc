"""The designs that a search has tried, so that none is simulated twice, whatever the goal."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsim.errors import InputError
from jaxsim.search.evaluator import Evaluator
from jaxsim.search.optimizer.goal import Goal, Metric, Scores
from jaxsim.search.optimizer.space import Point, Points, Space
from jaxsim.search.settings import LAYOUT_FIELDS, SETTING_BEHIND, flag
from jaxsim.serving import simulate
from jaxsim.training import Layout, search
from jaxsim.training.space import code_of


class Design(NamedTuple):
    """One design that `optimize` returns, with its exact results.

    Attributes:
        variables: The value of each of the study's variables, in bytes, seconds and bytes per second.
        objectives: The value of each of the study's objectives, those to maximize first.
        metrics: The rest of its row in a sweep's table.
    """

    variables: dict[str, Any]
    objectives: tuple[float, ...]
    metrics: dict[str, Any]


class Trial(dict[str, Any]):
    """One design's settings and metrics, by name. An objective that is a function is given this."""

    def __init__(self, values: dict[str, Any], run: Callable[[], Any]) -> None:
        super().__init__(values)
        self._run = run

    def __missing__(self, name: str) -> Any:
        if name in SETTING_BEHIND:
            raise InputError(f"The objective asks for {name}, which needs {flag(SETTING_BEHIND[name])} in the study.")
        raise KeyError(name)

    @property
    def result(self) -> Any:
        """The whole `Result` of a serving design or the `Ranking` of a training layout, for one more simulation."""
        return self._run()

    @property
    def layout(self) -> Layout:
        """The layout that was chosen for a training design."""
        return Layout(**{field: code_of(field, self[name]) for name, field in LAYOUT_FIELDS.items()})

    def with_values(self, values: dict[str, Any]) -> "Trial":
        """A copy with other settings and metrics, such as a relaxation predicts, but the same `result`."""
        return Trial(self | values, self._run)

    def value_of(self, metric: Metric) -> float:
        value = self[metric] if isinstance(metric, str) else metric(self)
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise InputError(f"The objective gave {value!r:.60}. It must give one number for a design.")
        return float(value)


class Trials:
    """Every design tried so far, numbered in order.

    Args:
        evaluator: It simulates the designs.
        space: The study's variables.
        max_designs: No more than this are tried.
        on_change: Called whenever designs have been added.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        space: Space,
        max_designs: int | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.evaluator, self.study, self.space = evaluator, evaluator.study, space
        self.points: list[Point] = []
        self.rows: list[dict[str, Any]] = []  # From `Evaluator.rows`.
        self.simulations = self.gradients = 0  # A design that cannot be built takes no simulation.
        self._seen: set[Point] = set()
        self._columns: dict[Metric, list[float]] = {}
        self._on_change, self._max_designs = on_change, min(max_designs or space.size, space.size)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_full(self) -> bool:
        return len(self) >= self._max_designs

    def unseen(self, points: Points | Iterable[Point]) -> list[Point]:
        """Those of `points` that have not been tried, each once."""
        listed = map(tuple, points.tolist()) if isinstance(points, np.ndarray) else points
        return [point for point in dict.fromkeys(listed) if point not in self._seen]

    def evaluate(self, points: Points | Iterable[Point]) -> None:
        """Try the `points` that are new, as far as there is room."""
        points = self.unseen(points)[: self._max_designs - len(self)]
        if not points:
            return
        rows = self.evaluator.rows([self.space.design(point) for point in points])
        self.simulations += sum(len(row.keys() - {"feasible", "reason"}) > len(self.space.axes) for row in rows)
        self.points += points
        self.rows += rows
        self._seen.update(points)
        self._on_change()

    def scores(self, goal: Goal) -> Scores:
        return goal.scores(self.column)

    def best(self, goal: Goal) -> int:
        return self.scores(goal).best

    def column(self, metric: Metric) -> Float[np.ndarray, " n"]:
        """A metric of every trial. It is NaN where a design is invalid, or requests fail on it."""
        values = self._columns.setdefault(metric, [])
        for number in range(len(values), len(self)):
            values.append(math.nan if self.rows[number]["reason"] else self.trial(number).value_of(metric))
        return np.array(values)

    def trial(self, number: int) -> Trial:
        settings = self.study.settings(self._variables(number))
        return Trial(settings | self.rows[number], functools.cache(lambda: self._result(number)))

    def design(self, number: int) -> Design:
        variables = self._variables(number)
        objectives = tuple(float(self.column(objective.metric)[number]) for objective in self.study.objectives)
        metrics = {name: value for name, value in self.rows[number].items() if name not in (*variables, "reason")}
        return Design(variables, objectives, metrics)

    def build(self, number: int) -> Any:
        """What `Evaluator.build` gives for a trial."""
        return self.evaluator.build(self._variables(number))

    def _variables(self, number: int) -> dict[str, Any]:
        return self.space.design(self.points[number])

    def _result(self, number: int) -> Any:
        row, built = self.rows[number], self.build(number)
        if self.study.kind == "training":
            return search(built.job, **{field: row[name] for name, field in LAYOUT_FIELDS.items()})
        return simulate(built.deployment, built.workload.at_rate(row.get("capacity_rate_scale") or 1.0), built.slo)
