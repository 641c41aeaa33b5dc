"""The tables, plots and JSON of `jaxsim sweep`."""

import functools
import math
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.report.document import Block, Headline, Plot, Report, Table
from jaxsim.report.quantities import SHOWN, cell, heading, quantity
from jaxsim.report.sweep_plots import MOST_POINTS, plot_effects, plot_trade_off
from jaxsim.search import Objective, Study

_MOST_REASONS = 5
# What is plotted, where a study has fewer than two objectives: a gain, then a price.
_USUAL_GOALS = {
    "serving": (Objective("output_throughput_per_gpu", maximize=True), Objective("p99_tpot_ms", maximize=False)),
    "training": (Objective("tokens_per_s", maximize=True), Objective("network_cost_usd", maximize=False)),
}


def sweep_report(
    study: Study, table: pd.DataFrame, top: int = 20, output: Path | None = None, *, with_rows: bool = False
) -> Report:
    """Report a sweep: its best designs, why others are invalid, and plots of the trade-off and of each variable.

    Args:
        study: The study that was swept.
        table: From `jaxsim.sweep` or `jaxsim.read_sweep`.
        top: How many designs to list: the best by the study's first objective, or else the first. Default 20.
        output: The file that the table was written to, which the report names. Default None.
        with_rows: Whether the summary has every row of the table. Default False.

    Returns:
        A `Report`, which prints, saves a page, and has the command's JSON as its `summary`.
    """
    reasons = table["reason"].value_counts().drop("", errors="ignore")
    goals = [goal for goal in study.objectives if isinstance(goal.metric, str) and goal.metric in table]
    ascending = {"feasible": False} | {str(goal.metric): not goal.maximize for goal in goals[:1]}
    ranking = table[list(ascending)][table["reason"] == ""]
    best = table.loc[ranking.sort_values(list(ascending), ascending=[*ascending.values()], kind="stable").index[:top]]
    summary: dict[str, Any] = {
        "designs": len(table),
        "valid": len(ranking),
        "feasible": int(table["feasible"].sum()),
        "resumed": table.attrs.get("resumed", 0),
        "output": output and str(output),
        "top": _records(best, study),
    }
    if with_rows:
        summary["rows"] = _records(table, study)
    counts = {name.title(): f"{summary[name]:,}" for name in ("designs", "valid", "feasible")}
    blocks: list[Block] = [Headline(counts)]
    if len(best):
        named = [*study.variables, *(str(goal.metric) for goal in goals), *study.constraints, *SHOWN[study.kind]]
        if study.constraints:
            named.append("feasible")
        shown = [name for name in dict.fromkeys(named) if name in table]
        title = f"The best {len(best):,} by {goals[0].metric}" if goals else f"The first {len(best):,} that are valid"
        cells = [[cell(name, row[name]) for name in shown] for row in summary["top"]]
        blocks.append(Table([heading(name) for name in shown], cells, title, text_columns=0))
    if len(ranking):
        blocks += _plots(study, table, goals)
    blocks += [f"{count:,} invalid: {reason}" for reason, count in reasons.head(_MOST_REASONS).items()]
    if len(reasons) > _MOST_REASONS:
        blocks.append(f"{reasons.iloc[_MOST_REASONS:].sum():,} invalid for other reasons.")
    if summary["resumed"]:
        blocks.append(f"Resumed after {summary['resumed']:,} designs.")
    blocks.append(f"Wrote {output}." if output else "For every design and metric, give --output FILE.csv or .parquet.")
    title = f"{counts['Designs']} {study.kind} designs: {counts['Valid']} valid"
    if study.constraints:
        title += f", {counts['Feasible']} within the constraints"
    return Report(title, blocks, summary)


def _plots(study: Study, table: pd.DataFrame, goals: list[Objective]) -> list[Block]:
    gain, price = _USUAL_GOALS[study.kind]
    first = goals[0] if goals else gain
    if len(goals) == 2:
        second = goals[1]
    else:
        second = gain if any(word in str(first.metric) for word in ("usd", "power", "joules", "_ms")) else price
    written = {name: functools.partial(quantity, name) for name in study.variables}

    def describe(row: dict[str, Any]) -> str:
        return ", ".join(write(row[name]) for name, write in written.items())

    caption = f"Designs are named by {', '.join(written)}." if written else ""
    if len(table) > MOST_POINTS:
        caption += f" Of those off the front, {MOST_POINTS:,} are drawn, at random."
    plots: list[Block] = [Plot("Pareto front", lambda: plot_trade_off(table, second, first, describe), caption)]
    if written:
        note = "Over the valid designs. A variable of many values is cut into ranges, each named by its start."
        plots.append(Plot("The effect of each variable", lambda: plot_effects(table, first, written), note))
    return plots


def _records(table: pd.DataFrame, study: Study) -> list[dict[Any, Any]]:
    """Rows for JSON, which has no NaN or infinity. Such a metric becomes null, and such a setting text."""

    def plain(name: Any, value: Any) -> Any:
        if pd.isna(value) or value in (math.inf, -math.inf):
            return str(value) if name in study.variables else None
        return value

    return [{name: plain(name, value) for name, value in row.items()} for row in table.to_dict("records")]
