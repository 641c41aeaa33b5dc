"""The tables, plots and JSON of `jaxsim optimize`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.report import charts
from jaxsim.report.document import Block, Headline, Plot, Report, Table
from jaxsim.report.quantities import SHOWN, cell, heading, quantity
from jaxsim.search.optimizer.result import Constraint, OptimizeResult, objective_names
from jaxsim.search.optimizer.trials import Design
from jaxsim.search.settings import LAYOUT_FIELDS, flag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLUMNS = 6  # Designs that are listed side by side.
_DETAILS = {
    "serving": ("capacity", "gpus", "usd_per_hour", "power_w", "tokens_per_s_per_user", "slo_attainment"),
    "training": ("tokens_per_s", "total_cost_usd", "total_power_w"),
}


def _summary(result: OptimizeResult) -> dict[str, Any]:
    """What `--json` prints. Quantities are in bytes, seconds and bytes per second."""
    names = objective_names(result.study)

    def described(design: Design) -> dict[str, Any]:
        objectives = dict(zip(names, design.objectives, strict=True))
        return {"variables": _plain(design.variables), "objectives": objectives, "metrics": _plain(design.metrics)}

    def constraint(each: Constraint) -> dict[str, Any]:
        own = {name: getattr(each, name) for name in ("metric", "bound", "limit", "value", "holds", "binds")}
        if each.relaxed is None:
            return own | {"relaxed": None}
        worth = {"limit": each.relaxed_limit, "objective_change": _change(result.best, each.relaxed)}
        return own | {"relaxed": worth | described(each.relaxed)}

    return {
        "feasible": result.feasible,
        "best" if result.feasible else "nearest": described(result.best),
        "constraints": list(map(constraint, result.constraints)),
        "runners_up": list(map(described, result.runners_up)),
        "front": list(map(described, result.front)),
        "commands": [command._asdict() for command in result.commands],
        "designs_tried": len(result.history),
        "simulations": result.simulations,
        "gradients": result.gradients,
        "exhaustive": result.is_exhaustive,
        "notes": result.notes,
    }


def search_report(result: OptimizeResult) -> Report:
    """Report a search: the best design or the front, what each constraint costs, and how to start the design.

    Args:
        result: From `jaxsim.optimize`.

    Returns:
        A `Report`, which prints, saves a page, and has the command's JSON as its `summary`.
    """
    study, best, names = result.study, result.best, objective_names(result.study)
    tried = f"{len(result.history):,} designs tried"
    if result.is_exhaustive:
        tried = f"all {tried}"
    if not result.feasible:
        title, listed, caption = f"No design keeps the constraints, of {tried}", [best], "The nearest"
    elif result.front:
        title = f"{len(result.front):,} on the Pareto front of {' and '.join(names)}, of {tried}"
        listed, caption = result.front, "The front"
    else:
        extreme = "Highest" if study.objectives[0].maximize else "Lowest"
        title = f"{extreme} {names[0]}: {cell(names[0], best.objectives[0])}, of {tried}"
        listed, caption = [best, *result.runners_up], "The best and the runners-up" if result.runners_up else "The best"
    rows = [each.metrics | each.variables | dict(zip(names, each.objectives, strict=True)) for each in listed]
    shown = [name for name in dict.fromkeys([*study.variables, *names, *study.constraints]) if name in rows[0]]
    details = [name for name in (*_DETAILS[study.kind], *SHOWN[study.kind]) if name in rows[0] and name not in shown]
    blocks: list[Block] = [
        Headline({name: quantity(name, rows[0][name]) for name in dict.fromkeys([*names, *study.variables])}),
        _designs_table(shown, rows, caption),
        "The first: " + ", ".join(f"{name} {quantity(name, rows[0][name])}" for name in details) + ".",
    ]
    if study.kind == "training":
        layout = [f"{field} {cell(name, rows[0][name])}" for name, field in LAYOUT_FIELDS.items()]
        blocks.append(f"Its layout: {', '.join(layout)}.")
    blocks += [_constraint_text(result, constraint) for constraint in result.constraints]
    for command in result.commands:
        blocks += [f"{command.what}:", f"  {command.line}", *command.notes]
    if result.front:
        blocks.append(Plot("Pareto front", lambda: _plot_front(result), "Grey designs are feasible, but are beaten."))
    elif result.feasible:
        blocks.append(Plot("Progress", lambda: _plot_progress(result), "Each point is one exact simulation."))
    blocks += [f"Note: {note}" for note in result.notes]
    return Report(title, blocks, _summary(result))


def _designs_table(names: list[str], rows: list[dict[str, Any]], title: str) -> Table:
    """A few designs of many variables read better as columns."""
    if len(rows) <= _MOST_COLUMNS:
        cells = [[name, *(quantity(name, row[name]) for row in rows)] for name in names]
        return Table(["", *map(str, range(1, len(rows) + 1))], cells, title)
    return Table([*map(heading, names)], [[cell(name, row[name]) for name in names] for row in rows], title, 0)


def _constraint_text(result: OptimizeResult, each: Constraint) -> str:
    """A sentence on whether a limit holds, and on what loosening it is worth."""
    limit, value = (quantity(each.metric, number) for number in (each.limit, each.value))
    start = f"{each.metric} is {value}, {'within' if each.holds else 'against'} its {each.bound} of {limit}"
    if not each.holds:
        start = f"FAILS: {start}"
        if each.limit:
            start += f", and so {abs(each.value / each.limit - 1):.1%} off"
    if each.relaxed is None:
        is_known = result.feasible and not result.front
        return f"{start}. No better design was found beyond it." if is_known else f"{start}."
    changes = ", ".join(
        f"{flag(name)} {quantity(name, value)}"
        for name, value in each.relaxed.variables.items()
        if value != result.best.variables[name]
    )
    at, by = quantity(each.metric, each.relaxed_limit), f"with {changes}" if changes else "on the same design"
    if not result.feasible:
        remedy = f"{start}. A {each.bound} of {at} would make the study feasible"
        return f"{remedy}, {by}." if changes else f"{remedy}."
    name, change = objective_names(result.study)[0], _change(result.best, each.relaxed)
    gain = cell(name, each.relaxed.objectives[0]) + ("" if change is None else f" ({change:+.1%})")
    return f"{start}. That limit rules out a better design: at a {each.bound} of {at}, {name} would be {gain}, {by}."


def _change(best: Design, other: Design) -> float | None:
    """The other design's first objective, as a relative change from the best's."""
    now = best.objectives[0]
    return (other.objectives[0] - now) / abs(now) if now else None


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, which a request rate may be."""
    return {name: str(v) if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}


def _plot_progress(result: OptimizeResult) -> "Figure":
    """The objective of each design in the order tried, and the best so far."""
    (name,), history = objective_names(result.study), result.history
    values, is_feasible = history[name].to_numpy(float), history["feasible"].to_numpy(bool)
    tried = np.arange(1, len(values) + 1)
    better = np.fmax if result.study.objectives[0].maximize else np.fmin
    figure, (axes,) = charts.panels(height=3.4)
    charts.points(axes, tried[~is_feasible], values[~is_feasible], color="#b4bcc4", label="breaks a constraint")
    charts.points(axes, tried[is_feasible], values[is_feasible], label="feasible")
    so_far = better.accumulate(np.where(is_feasible, values, np.nan))
    axes.step(tried, so_far, where="post", color=charts.COLORS[1], label="the best so far")
    is_wide = np.nanmax(values) > 10 * np.nanmin(values) > 0
    axes.set(xlabel="designs tried", ylabel=name, yscale="log" if is_wide else "linear")
    charts.legend(axes)
    return figure


def _plot_front(result: OptimizeResult) -> "Figure":
    """The feasible designs by their two objectives, with the front's named."""
    names, feasible = objective_names(result.study), result.history[result.history["feasible"]]
    x, y = np.vstack([[design.objectives for design in result.front], feasible[names].to_numpy(float)]).T
    labels = [", ".join(quantity(*each) for each in design.variables.items()) for design in result.front]
    figure, (axes,) = charts.panels(height=4.2)
    charts.front(axes, x, y, np.arange(len(x)) < len(labels), labels)
    axes.set(xlabel=names[0], ylabel=names[1])
    return figure
