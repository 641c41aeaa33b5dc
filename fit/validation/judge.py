"""Whether one set of costs may replace another, over a matrix of measured cells."""

import dataclasses
import fnmatch
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.costs import Costs
from jaxsim.errors import InputError
from jaxsim.fit.validation.predict import validate
from jaxsim.fit.validation.sources import Sources, read_measured
from jaxsim.fit.validation.validation import Validation
from jaxsim.specs import Gpu
from jaxsim.specs.names import suggest

IMPROVE = ("mean_ttft_ms", "p99_ttft_ms")
GUARD = ("m*_ttft_ms", "p*_ttft_ms", "m*_e2el_ms", "p*_e2el_ms")  # Means, medians and percentiles.

Pricing = str | Path | Costs | Gpu


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    # A row for each rule applied: `cell`, `metric`, `rule` (improve or guard), `baseline_percent`, `candidate_percent`,
    # `gain_points` (the fall in absolute bias), `least_gain_points` and `passed`. A missing prediction fails.
    checks: pd.DataFrame
    baseline: Validation
    candidate: Validation

    @property
    def passed(self) -> bool:
        return bool(self.checks.passed.all())

    @property
    def failing_cells(self) -> list[str]:
        return self.checks.cell[~self.checks.passed].unique().tolist()


def verdict(
    measured: Sources,
    baseline: Pricing,
    candidate: Pricing,
    targets: str | Sequence[str] = (),
    *,
    improve: str | Sequence[str] = IMPROVE,
    improve_by_points: float = 5.0,
    guard: str | Sequence[str] = GUARD,
    worsen_by_points: float = 5.0,
    ignore_diagnostic: bool = False,
    range_ratio: float = 0.0,
    **settings: Any,
) -> Verdict:
    """In the `targets`, each statistic to `improve` must lose that much absolute bias; nowhere may one of `guard` gain
    more than `worsen_by_points`. Names of cells and statistics may have wildcards.

    `baseline` and `candidate` are each a cost file or a GPU. `settings` are those of `validate`.
    """
    for name, points in (("improvement", improve_by_points), ("worsening", worsen_by_points)):
        if not 0 <= points < math.inf:
            raise InputError(f"The {name} is {points} points; give a finite number of at least 0.")
    read = read_measured(measured, range_ratio)
    before, after = (validate(read, **_pricing(each), **settings) for each in (baseline, candidate))
    rows = before.rows[before.rows.measured > 0]
    table = rows[["cell", "metric"]].drop_duplicates()
    for name, validation in (("baseline", before), ("candidate", after)):
        table = table.join(validation.bias.bias_percent.rename(f"{name}_percent"), on=["cell", "metric"])
    table["gain_points"] = table.baseline_percent.abs() - table.candidate_percent.abs()

    aimed = table[_matches(table.cell, targets, "--target", "Cells")]
    improved = [_improved(rows, _listed(improve), str(cell)) for cell, rows in aimed.groupby("cell", sort=False)]
    # What the baseline cannot predict cannot get worse.
    guarded = table[_matches(table.metric, guard, "--guard", "Measured", guard == GUARD)].dropna(
        subset="baseline_percent"
    )
    if ignore_diagnostic:
        guarded = guarded[~guarded.cell.isin(before.cells.index[before.cells.diagnostic])]
    rules = [each.assign(rule="improve", least_gain_points=improve_by_points) for each in improved]
    checks = pd.concat([*rules, guarded.assign(rule="guard", least_gain_points=-worsen_by_points)], ignore_index=True)
    if checks.empty:
        raise InputError(
            "There is nothing to judge: no cell is a --target, and the baseline predicts no statistic of --guard. "
            f"Measured: {', '.join(table.metric.unique())}."
        )
    return Verdict(checks.assign(passed=checks.gain_points >= checks.least_gain_points), before, after)


def _pricing(given: Pricing) -> dict[str, Any]:
    if isinstance(given, Costs | Gpu):
        return {"costs" if isinstance(given, Costs) else "gpu": given}
    path = Path(given)
    return {"costs" if path.suffix != ".toml" and (path.suffix or path.is_file()) else "gpu": given}


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matches(
    names: pd.Series, patterns: str | Sequence[str], option: str, label: str, may_miss: bool = False
) -> pd.Series:
    known, chosen = names.unique().tolist(), []
    for pattern in _listed(patterns):
        if not (found := [pattern] if pattern in known else fnmatch.filter(known, pattern)) and not may_miss:
            raise InputError(f"{option} {pattern} matches nothing. {suggest(pattern, known[:50], label=label)}")
        chosen += found
    return names.isin(chosen)


def _improved(rows: pd.DataFrame, patterns: list[str], cell: str) -> pd.DataFrame:
    return rows[_matches(rows.metric, patterns, f"In {cell}, --improve", "Measured")]
