"""What `jaxsim sweep` reports."""

import math
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.report.document import Block, Headline, Report, Table
from jaxsim.report.quantities import SHOWN, cell, heading
from jaxsim.search import Study

_MOST_REASONS = 5


def sweep_report(
    study: Study, table: pd.DataFrame, top: int = 20, output: Path | None = None, *, with_rows: bool = False
) -> Report:
    """The `top` designs of a sweep's table by the study's objective, or its first, and why others are invalid."""
    reasons = table["reason"].value_counts().drop("", errors="ignore")
    goals = [goal for goal in study.objectives if isinstance(goal.metric, str) and goal.metric in table]
    ranking = table[[*dict.fromkeys(["feasible", *(goal.metric for goal in goals[:1])])]][table["reason"] == ""]
    order = [False, *(not goal.maximize for goal in goals[:1])][: ranking.shape[1]]
    best = table.loc[ranking.sort_values(list(ranking), ascending=order, kind="stable").index[:top]]
    summary = {
        "designs": len(table),
        "valid": len(ranking),
        "feasible": int(table["feasible"].sum()),
        "resumed": table.attrs.get("resumed", 0),
        "output": output and str(output),
        "top": _records(best, study),
        **({"rows": _records(table, study)} if with_rows else {}),
    }
    counts = {name.title(): f"{summary[name]:,}" for name in ("designs", "valid", "feasible")}
    blocks: list[Block] = [Headline(counts)]
    if len(best):
        named = [*study.variables, *(goal.metric for goal in goals), *study.constraints, *SHOWN[study.kind]]
        shown = [name for name in dict.fromkeys(named + ["feasible"] * bool(study.constraints)) if name in table]
        title = f"The best {len(best):,} by {goals[0].metric}" if goals else f"The first {len(best):,} that are valid"
        cells = [[cell(name, row[name]) for name in shown] for row in summary["top"]]
        blocks.append(Table([heading(name) for name in shown], cells, title, text_columns=0))
    blocks += [f"{count:,} invalid: {reason}" for reason, count in reasons.head(_MOST_REASONS).items()]
    if len(reasons) > _MOST_REASONS:
        blocks.append(f"{reasons.iloc[_MOST_REASONS:].sum():,} invalid for other reasons.")
    if summary["resumed"]:
        blocks.append(f"Resumed after {summary['resumed']:,} designs.")
    blocks.append(f"Wrote {output}." if output else "For every design and metric, give --output FILE.csv or .parquet.")
    title = "{Designs} {kind} designs: {Valid} valid" + ", {Feasible} within the constraints" * bool(study.constraints)
    return Report(title.format(kind=study.kind, **counts), blocks, summary)


def _records(table: pd.DataFrame, study: Study) -> list[dict[Any, Any]]:
    """JSON has no NaN and no infinity. A metric becomes null, and a setting such as the request rate "inf"."""

    def plain(name: Any, value: Any) -> Any:
        if pd.isna(value) or value in (math.inf, -math.inf):
            return str(value) if name in study.variables else None
        return value

    return [{name: plain(name, value) for name, value in row.items()} for row in table.to_dict("records")]
