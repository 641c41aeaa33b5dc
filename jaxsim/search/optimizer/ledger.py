"""Every design that has been simulated, so that none is simulated twice, whatever the goal."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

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


class Simulated(dict[str, Any]):
    """One design's settings and metrics, by name: what an objective that is a function is given."""

    def __init__(self, values: dict[str, Any], run: Callable[[], Any]) -> None:
        super().__init__(values)
        self.run = run

    def __missing__(self, name: str) -> Any:
        if name in SETTING_BEHIND:
            raise InputError(f"The objective asks for {name}, which needs {flag(SETTING_BEHIND[name])} in the study.")
        raise KeyError(name)

    @property
    def result(self) -> Any:
        """The whole `Result` of a serving design or the `Ranking` of a training layout, for one more simulation."""
        return self.run()

    @property
    def layout(self) -> Layout:
        """Of a training design."""
        return Layout(**{field: code_of(field, self[name]) for name, field in LAYOUT_FIELDS.items()})


class Ledger:
    def __init__(
        self, evaluator: Evaluator, space: Space, most: float = math.inf, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.evaluator, self.study, self.space = evaluator, evaluator.study, space
        self.points: list[Point] = []
        self.rows: list[dict[str, Any]] = []
        self.simulations = self.gradients = 0  # A design that cannot be built takes no simulation.
        self._seen: set[Point] = set()
        self._columns: dict[Metric, list[float]] = {}
        self._on_change, self._most = on_change, min(most, space.size)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_full(self) -> bool:
        return len(self) >= self._most

    def unseen(self, points: Points | Iterable[Point]) -> list[Point]:
        listed = map(tuple, points.tolist()) if isinstance(points, np.ndarray) else points
        return [point for point in dict.fromkeys(listed) if point not in self._seen]

    def evaluate(self, points: Points | Iterable[Point]) -> None:
        points = self.unseen(points)[: int(self._most) - len(self)]
        if points:
            rows = self.evaluator.rows([self.space.design(point) for point in points])
            self.simulations += sum(len(row.keys() - {"feasible", "reason"}) > len(self.space.axes) for row in rows)
            self.points += points
            self.rows += rows
            self._seen.update(points)
            self._on_change()

    def scores(self, goal: Goal) -> Scores:
        return goal.scores(self.column)

    def best(self, goal: Goal) -> int:
        return int(self.scores(goal).order[0])

    def column(self, metric: Metric) -> Float[np.ndarray, " n"]:
        """NaN where a design is invalid, or requests fail on it."""
        values = self._columns.setdefault(metric, [])
        for index in range(len(values), len(self)):
            values.append(math.nan if self.rows[index]["reason"] else measured(metric, self.simulated(index)))
        return np.array(values)

    def simulated(self, index: int) -> Simulated:
        design = self.space.design(self.points[index])
        return Simulated(self.study.settings(design) | self.rows[index], functools.cache(lambda: self._result(index)))

    def _result(self, index: int) -> Any:
        row, built = self.rows[index], self.evaluator.build(self.space.design(self.points[index]))
        if self.study.kind == "training":
            return search(built[0], **{field: row[name] for name, field in LAYOUT_FIELDS.items()})
        deployment, workload, slo = built
        return simulate(deployment, workload.at_rate(row.get("capacity_rate_scale") or 1.0), slo)


def measured(metric: Metric, design: Simulated) -> float:
    value = design[metric] if isinstance(metric, str) else metric(design)
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise InputError(f"The objective gave {value!r:.60}. It must give one number for a design.")
    return float(value)
