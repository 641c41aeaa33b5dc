"""What a search found. Every figure in it is from an exact simulation."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsim.search.command import Command
from jaxsim.search.megatron_command import megatron_command
from jaxsim.search.optimizer.goal import Goal, Limit
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.settings import flag
from jaxsim.search.study import Study
from jaxsim.search.vllm_command import vllm_commands
from jaxsim.training.search import layout_notes

_MOST_REASONS = 3


class Design(NamedTuple):
    variables: dict[str, Any]  # In bytes, seconds and bytes per second.
    objectives: tuple[float, ...]  # In the order of the study's.
    metrics: dict[str, Any]


class Constraint(NamedTuple):
    """One limit, at the best design. It binds if a better design breaks it and no other."""

    metric: str
    bound: str  # "max" or "min".
    limit: float
    value: float
    holds: bool
    relaxed_limit: float | None = None  # The limit at which
    relaxed: Design | None = None  # this design would be the best. If none is feasible, it is the nearest.

    @property
    def binds(self) -> bool:
        return self.relaxed is not None


@dataclass(frozen=True)
class Answer:
    """If no design is `feasible`, `best` is the one that comes nearest. With two objectives, it ends the `front`."""

    study: Study = field(repr=False)
    feasible: bool
    best: Design
    runners_up: list[Design]
    front: list[Design]
    constraints: list[Constraint]
    commands: list[Command]
    notes: list[str]
    is_exhaustive: bool  # Whether every design was tried.
    simulations: int
    gradients: int
    history: pd.DataFrame = field(repr=False)  # Every design tried, in order, as `sweep` would list it.


def design_at(ledger: Ledger, index: int) -> Design:
    variables = ledger.space.design(ledger.points[index])
    objectives = tuple(float(ledger.column(metric)[index]) for metric, _ in ledger.study.objectives)
    metrics = {name: value for name, value in ledger.rows[index].items() if name not in (*variables, "reason")}
    return Design(variables, objectives, metrics)


def runners_up(ledger: Ledger, goal: Goal, count: int) -> list[Design]:
    """The next best that are really others: not alike in every metric, or but for a small continuous change."""
    scores, axes = ledger.scores(goal), ledger.space.axes
    kept: list[int] = []

    def is_alike(one: int, other: int) -> bool:
        if design_at(ledger, one)[1:] == design_at(ledger, other)[1:]:
            return True
        pairs = zip(axes, ledger.points[one], ledger.points[other], strict=True)
        return all(
            a == b or (axis.is_fine and abs(axis.positions[a] - axis.positions[b]) < 0.2) for axis, a, b in pairs
        )

    for index in scores.order[scores.violation[scores.order] == 0]:
        if len(kept) <= count and not any(is_alike(index, other) for other in kept):
            kept.append(index)
    return [design_at(ledger, index) for index in kept[1:]]


def constraint_at(ledger: Ledger, best: int, limit: Limit, relaxed: tuple[float, Design] | None) -> Constraint:
    value = float(ledger.column(limit.metric)[best])
    own = str(limit.metric), "max" if limit.is_max else "min", limit.value, value, bool(limit.holds(value))
    return Constraint(*own, *(relaxed or ()))


def commands_and_notes(ledger: Ledger, best: int) -> tuple[list[Command], list[str]]:
    study, design = ledger.study, ledger.simulated(best)
    built = ledger.evaluator.build(ledger.space.design(ledger.points[best]))[0]
    if study.kind == "serving":
        commands, notes = vllm_commands(built, design), built.notes()
    else:
        layout = design.layout
        commands, notes = [megatron_command(built, layout)], layout_notes(built, layout)
        if not built.model.splits_over(int(layout.tp)):  # The Rail-only paper's assumptions allow it.
            commands = []
            notes.append(f"Megatron-LM cannot run this layout: TP {layout.tp} does not divide the heads and the MLP.")
    return commands, [*_at_the_edge(ledger, best), *refusals(ledger), *_assumed_prices(study), *notes]


def _at_the_edge(ledger: Ledger, best: int) -> list[str]:
    ends = [
        f"{flag(axis.name)} at its {'most' if index else 'least'}"
        for axis, index in zip(ledger.space.axes, ledger.points[best], strict=True)
        if axis.is_ordered and len(axis) > 2 and index in (0, len(axis) - 1) and axis.levels[index] != 1
    ]
    return [f"The design has {', '.join(ends)}. A wider range may hold a better one."] if ends else []


def refusals(ledger: Ledger) -> list[str]:
    """One example of each of the commonest reasons. Those that differ only in their numbers count as one."""
    reasons = [row["reason"] for row in ledger.rows if row["reason"]]
    kinds = ["".join(filter(str.isalpha, reason))[:24] for reason in reasons]
    return [
        f"{count:,} of the {len(ledger):,} designs tried were set aside, as in: {reasons[kinds.index(kind)]}"
        for kind, count in Counter(kinds).most_common(_MOST_REASONS)
    ]


def _assumed_prices(study: Study) -> list[str]:
    metrics = [metric for metric, _ in study.objectives] + list(study.constraints)
    if not any(callable(metric) or "usd" in metric for metric in metrics):
        return []
    needed = ["hb_doubling_usd", "bandwidth_exponent", *(["gpu_usd_per_hour"] if study.kind == "serving" else [])]
    assumed = [flag(name) for name in needed if not study.values(name)]
    return [f"These prices are assumed: {', '.join(assumed)}. Set your own."] if assumed else []


def history(ledger: Ledger) -> pd.DataFrame:
    table = pd.DataFrame(ledger.rows)
    for place, (metric, _) in enumerate(ledger.study.objectives):
        if callable(metric):
            table[objective_names(ledger.study)[place]] = np.asarray(ledger.column(metric))
    return table


def objective_names(study: Study) -> list[str]:
    """A function is called the objective."""
    numbers = ["", "_2"]
    return [m if isinstance(m, str) else f"objective{n}" for (m, _), n in zip(study.objectives, numbers, strict=False)]
