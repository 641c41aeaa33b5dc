"""What `jaxsim optimize` reports."""

import math
from typing import Any

from jaxsim.report.document import Block, Headline, Plot, Report, Table
from jaxsim.report.quantities import SHOWN, cell, heading, quantity
from jaxsim.report.search_plots import front_plot, progress_plot
from jaxsim.search.optimizer.answer import Answer, Constraint, Design, objective_names
from jaxsim.search.settings import LAYOUT_FIELDS, flag

_DETAILS = {
    "serving": ("capacity", "gpus", "usd_per_hour", "power_w", "tokens_per_s_per_user", "slo_attainment"),
    "training": ("tokens_per_s", "total_cost_usd", "total_power_w"),
}


def search_summary(answer: Answer) -> dict[str, Any]:
    """Ready for JSON. Quantities are in bytes, seconds and bytes per second."""
    names = objective_names(answer.study)

    def described(design: Design) -> dict[str, Any]:
        objectives = dict(zip(names, design.objectives, strict=True))
        return {"variables": _plain(design.variables), "objectives": objectives, "metrics": _plain(design.metrics)}

    def constraint(each: Constraint) -> dict[str, Any]:
        own = {name: getattr(each, name) for name in ("metric", "bound", "limit", "value", "holds", "binds")}
        if each.relaxed is None:
            return own | {"relaxed": None}
        worth = {"limit": each.relaxed_limit, "objective_change": _change(answer.best, each.relaxed)}
        return own | {"relaxed": worth | described(each.relaxed)}

    return {
        "feasible": answer.feasible,
        "best" if answer.feasible else "nearest": described(answer.best),
        "constraints": list(map(constraint, answer.constraints)),
        "runners_up": list(map(described, answer.runners_up)),
        "front": list(map(described, answer.front)),
        "commands": [command._asdict() for command in answer.commands],
        "designs_tried": len(answer.history),
        "simulations": answer.simulations,
        "gradients": answer.gradients,
        "exhaustive": answer.is_exhaustive,
        "notes": answer.notes,
    }


def search_report(answer: Answer) -> Report:
    """The best design or the front, what each constraint costs, and how to start it."""
    study, best, names = answer.study, answer.best, objective_names(answer.study)
    tried = f"{'all ' * answer.is_exhaustive}{len(answer.history):,} designs tried"
    if not answer.feasible:
        title, listed, caption = f"No design keeps the constraints, of {tried}", [best], "The nearest"
    elif answer.front:
        title = f"{len(answer.front):,} on the Pareto front of {' and '.join(names)}, of {tried}"
        listed, caption = answer.front, "The front"
    else:
        extreme = "Highest" if study.objectives[0].maximize else "Lowest"
        title = f"{extreme} {names[0]}: {cell(names[0], best.objectives[0])}, of {tried}"
        listed, caption = [best, *answer.runners_up], "The best" + " and the runners-up" * bool(answer.runners_up)
    rows = [each.metrics | each.variables | dict(zip(names, each.objectives, strict=True)) for each in listed]
    shown = [name for name in dict.fromkeys([*study.variables, *names, *study.constraints]) if name in rows[0]]
    details = [name for name in (*_DETAILS[study.kind], *SHOWN[study.kind]) if name in rows[0] and name not in shown]
    blocks: list[Block] = [
        Headline({name: quantity(name, rows[0][name]) for name in dict.fromkeys([*names, *study.variables])}),
        _designs(shown, rows, caption),
        "The first: " + ", ".join(f"{name} {quantity(name, rows[0][name])}" for name in details) + ".",
    ]
    if study.kind == "training":
        layout = [f"{field} {cell(name, rows[0][name])}" for name, field in LAYOUT_FIELDS.items()]
        blocks.append(f"Its layout: {', '.join(layout)}.")
    blocks += [_verdict(answer, constraint) for constraint in answer.constraints]
    for command in answer.commands:
        blocks += [f"{command.what}:", f"  {command.line}", *command.notes]
    if answer.front:
        blocks.append(Plot("Pareto front", lambda: front_plot(answer), "Grey designs are feasible, but are beaten."))
    elif answer.feasible:
        blocks.append(Plot("Progress", lambda: progress_plot(answer), "Each point is one exact simulation."))
    blocks += [f"Note: {note}" for note in answer.notes]
    return Report(title, blocks, search_summary(answer))


def _designs(names: list[str], rows: list[dict[str, Any]], title: str) -> Table:
    """A few designs of many variables read better as columns."""
    if len(rows) <= 6:
        cells = [[name, *(quantity(name, row[name]) for row in rows)] for name in names]
        return Table(["", *map(str, range(1, len(rows) + 1))], cells, title)
    return Table([*map(heading, names)], [[cell(name, row[name]) for name in names] for row in rows], title, 0)


def _verdict(answer: Answer, each: Constraint) -> str:
    limit, value = (quantity(each.metric, number) for number in (each.limit, each.value))
    start = f"{each.metric} is {value}, {'within' if each.holds else 'against'} its {each.bound} of {limit}"
    if not each.holds:
        start = f"FAILS: {start}" + (f", and so {abs(each.value / each.limit - 1):.1%} off" if each.limit else "")
    if each.relaxed is None:
        is_known = answer.feasible and not answer.front
        return f"{start}. No better design was found beyond it." if is_known else f"{start}."
    changes = ", ".join(
        f"{flag(name)} {quantity(name, value)}"
        for name, value in each.relaxed.variables.items()
        if value != answer.best.variables[name]
    )
    at, by = quantity(each.metric, each.relaxed_limit), f"with {changes}" if changes else "on the same design"
    if not answer.feasible:
        return f"{start}. A {each.bound} of {at} would make the study feasible" + f", {by}" * bool(changes) + "."
    name, change = objective_names(answer.study)[0], _change(answer.best, each.relaxed)
    gain = cell(name, each.relaxed.objectives[0]) + ("" if change is None else f" ({change:+.1%})")
    return f"{start}. That limit rules out a better design: at a {each.bound} of {at}, {name} would be {gain}, {by}."


def _change(best: Design, other: Design) -> float | None:
    now = best.objectives[0]
    return (other.objectives[0] - now) / abs(now) if now else None


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, which a request rate may be."""
    return {name: str(v) if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
