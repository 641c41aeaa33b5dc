"""The reports of `jaxsim validate` and `jaxsim verdict`."""

import functools
import json
from typing import Any

import pandas as pd

from jaxsim.fit.observation import ITERATION_TIME, STATISTICS, first_and_count
from jaxsim.fit.prediction.comparison import mean_error_percent
from jaxsim.fit.validation import Validation
from jaxsim.fit.validation.verdicts import Verdict
from jaxsim.report import validation_plots as plots
from jaxsim.report.document import Block, Headline, Plot, Report, Table

_MOST_LISTED = 10
_MOST_PLOTTED_CELLS = 12
_FEW_CELLS = 3  # With more, the terminal shows only means and p99s.


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as JSON objects, in which a missing value is null."""
    return json.loads(table.to_json(orient="records", double_precision=15))


def label(metric: str) -> str:
    """A statistic's name in words, such as "p99 TTFT" for p99_ttft_ms."""
    rank, _, latency = metric.removesuffix("_ms").partition("_")
    return f"{rank} {latency.upper().replace('E2EL', 'E2E')}" if metric.endswith("_ms") else metric


def validation_report(validation: Validation) -> Report:
    """The tables, page and JSON of `jaxsim validate`.

    Args:
        validation: What `validate` returned.

    Returns:
        A report of the bias in each cell, the errors over tables' rows, and what was not predicted.
    """
    summary, cells, rows = _summary(validation), validation.cells, validation.rows
    blocks: list[Block] = []
    if summary["mean_abs_error_percent"] is not None:
        text = f"{summary['mean_abs_error_percent']:.2f}%"
        blocks += [Headline({"Mean absolute error": text}), f"Mean absolute error {text}."]
    if len(cells) > _FEW_CELLS:
        blocks.append(_matrix(validation))
    for cell, each in zip(cells.index, summary["cells"], strict=True):
        blocks.append(_cell_table(validation, cell, each, page_only=len(cells) > _FEW_CELLS))
    if cells.diagnostic.any():
        blocks.append(
            "A diagnostic cell has a long queue, which magnifies a small error in step time. "
            "It shows where errors lie, but is a poor test of costs."
        )
    tabled = validation.scored[~validation.scored.cell.isin(cells.index)]
    if len(tabled):
        blocks += [_errors_table(validation, tabled.metric.unique().tolist()), _worst_table(tabled)]
        blocks.append(Plot("Predicted against measured", functools.partial(plots.parity, tabled, {"": "predicted"})))
    for cell in cells.index[:_MOST_PLOTTED_CELLS]:
        trials = [each for each in validation.distributions if each.cell == cell]
        caption = "Each trial has its own curves. A summary's measured percentiles are dots."
        blocks.append(Plot(f"Latencies in {cell}", functools.partial(plots.cdfs, trials, validation.rows), caption))
    for reason, ids in list(rows[rows.predicted.isna()].groupby("reason", sort=False).id)[:_MOST_LISTED]:
        blocks.append(f"Not predicted, {len(ids):,} values of {first_and_count(ids.unique().tolist())}: {reason}")
    blocks += [f"Note: {note}" for note in validation.notes]
    return Report(f"{summary['predicted']:,} of {summary['values']:,} measured values predicted", blocks, summary)


def _headline_rows(scored: pd.DataFrame) -> pd.DataFrame:
    """The rows of latencies and iteration times; a result's throughputs and spreads only if there is nothing else."""
    chosen = scored[scored.metric.isin([*STATISTICS, ITERATION_TIME])]
    return chosen if len(chosen) else scored


def _summary(validation: Validation) -> dict[str, Any]:
    rows, scored, cells = validation.rows, validation.scored, []
    by_cell = dict(iter(scored.groupby("cell")))
    for name, cell in zip(validation.cells.index, records(validation.cells), strict=True):
        own, bias = by_cell[name], validation.bias.loc[name]
        by_trial = own.groupby("metric").error_percent.agg(list)
        cells.append(
            {
                "name": name,
                "trials": own.id.unique().tolist(),
                "diagnostic": cell["diagnostic"],
                "p99_queue_wait_s": cell["p99_queue_wait_s"],
                "queue_wait": "measured" if cell["measured"] else "simulated",
                "mean_abs_error_percent": mean_error_percent(_headline_rows(own)),
                "bias": {
                    metric: each | {"trials_percent": by_trial[metric]}
                    for metric, each in zip(bias.index, records(bias), strict=True)
                },
            }
        )
    errors = validation.errors
    return {
        "values": len(rows),
        "predicted": int(rows.predicted.notna().sum()),
        "mean_abs_error_percent": mean_error_percent(_headline_rows(scored)),
        "errors": dict(zip(errors.index, records(errors), strict=True)),
        "cells": cells,
        "rows": records(rows),
        "notes": validation.notes,
    }


def _interval(bias: Any) -> str:
    return "" if bias.trials == 1 else f"{bias.low_percent:+z.1f} to {bias.high_percent:+z.1f}"


def _cell_table(validation: Validation, cell: str, summary: dict[str, Any], page_only: bool) -> Table:
    own = _headline_rows(validation.scored[validation.scored.cell == cell])
    means, trials = own.groupby("metric", sort=False)[["measured", "predicted"]].mean(), len(summary["trials"])
    rows = []
    for metric, (measured, predicted) in zip(means.index, means.to_numpy(), strict=True):
        bias = validation.bias.loc[cell].loc[metric]
        rows.append([label(metric), f"{measured:,.1f}", f"{predicted:,.1f}", f"{bias.bias_percent:+z.1f}"])
        if trials > 1:
            rows[-1].append(_interval(bias))
    title = (
        f"{cell}: {trials} {'trial' if trials == 1 else 'trials'}, "
        f"mean absolute error {summary['mean_abs_error_percent']:.2f}%, "
        f"{summary['queue_wait']} p99 queue wait {summary['p99_queue_wait_s']:.2f} s"
    )
    headings = ["ms", "measured", "predicted", "bias %"]
    if trials > 1:
        headings.append("95% over trials")
    return Table(headings, rows, _marked(title, summary["diagnostic"]), page_only=page_only)


def _marked(text: str, is_diagnostic: bool) -> str:
    return f"{text} (diagnostic)" if is_diagnostic else text


def _with_margin(bias: Any) -> str:
    text = f"{bias.bias_percent:+z.1f}"
    return text if bias.trials == 1 else f"{text} ±{bias.high_percent - bias.bias_percent:.1f}"


def _matrix(validation: Validation) -> Table:
    """The bias of the means and p99s, with a row for each cell."""
    measured = set(validation.bias.index.get_level_values("metric"))
    metrics = [name for name in STATISTICS if name.startswith(("mean", "p99")) and name in measured]
    rows = []
    for cell, trials, diagnostic in validation.cells[["trials", "diagnostic"]].itertuples():
        texts = {bias.Index: _with_margin(bias) for bias in validation.bias.loc[cell].itertuples()}
        rows.append([_marked(cell, diagnostic), str(trials), *(texts.get(name, "") for name in metrics)])
    return Table(["cell", "trials", *map(label, metrics)], rows, "Bias in %, with its 95% interval over trials")


def _errors_table(validation: Validation, metrics: list[str]) -> Table:
    rows = [
        [label(metric), f"{count:,}", *(f"{size:.1f}" for size in sizes), f"{bias:+z.1f}"]
        for metric, count, *sizes, bias in validation.errors.loc[metrics].itertuples()
    ]
    return Table(["", "rows", "mean", "median", "p90", "worst", "bias"], rows, "Absolute error in %")


def _worst_table(scored: pd.DataFrame) -> Table:
    worst = scored.sort_values("error_percent", key=abs, ascending=False).head(_MOST_LISTED)
    rows = [
        [name, metric, f"{measured:,.2f}", f"{predicted:,.2f}", f"{error:+.1f}"]
        for name, metric, measured, predicted, error in worst.drop(columns=["reason", "cell"]).itertuples(index=False)
    ]
    return Table(["id", "metric", "measured", "predicted", "error %"], rows, "The largest errors", text_columns=2)


def verdict_report(verdict: Verdict) -> Report:
    """The tables, page and JSON of `jaxsim verdict`.

    Args:
        verdict: What `verdict` returned.

    Returns:
        A report of every check, with those that failed first.
    """
    checks, cells = verdict.checks, verdict.baseline.cells
    summary = {
        "passed": verdict.passed,
        "failing_cells": verdict.failing_cells,
        "diagnostic_cells": cells.index[cells.diagnostic].tolist(),
        "checks": records(checks),
        "notes": list(dict.fromkeys(verdict.baseline.notes + verdict.candidate.notes)),
    }

    def table(chosen: pd.DataFrame, title: str, page_only: bool = False) -> list[Block]:
        columns = ["baseline_percent", "candidate_percent", "gain_points", "least_gain_points"]
        rows = [
            [cell, label(metric), rule, *(f"{number:+z.1f}".replace("+nan", "none") for number in numbers)]
            for cell, metric, rule, *numbers in chosen[["cell", "metric", "rule", *columns]].itertuples(index=False)
        ]
        headings = ["cell", "statistic", "rule", "baseline %", "candidate %", "gain", "needs"]
        return [Table(headings, rows, title, text_columns=3, page_only=page_only)] if rows else []

    blocks = [
        *table(checks[~checks.passed], "Failed"),
        *table(checks[checks.passed & (checks.rule == "improve")], "Targets met"),
        *table(checks[checks.passed & (checks.rule == "guard")], "Guards held", page_only=True),
        "The gain is the fall in absolute bias, in points.",
        Plot("Bias before and after", functools.partial(plots.shifts, checks)),
    ]
    unpredicted = verdict.candidate.rows[verdict.candidate.rows.cell.isin(checks.cell[checks.gain_points.isna()])]
    blocks += [f"Not predicted: {reason}" for reason in unpredicted.reason.unique()[:_MOST_LISTED] if reason]
    title = (
        f"PASS: all {len(checks):,} checks hold" if verdict.passed else f"FAIL in {', '.join(verdict.failing_cells)}"
    )
    return Report(title, blocks, summary)
