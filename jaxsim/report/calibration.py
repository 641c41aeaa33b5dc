"""What `jaxsim calibrate` says."""

import functools
from typing import Any

import pandas as pd

from jaxsim.fit import Calibrated
from jaxsim.fit.calibration.terms import is_time
from jaxsim.fit.validation.validation import scored
from jaxsim.report import validation_plots as plots
from jaxsim.report.document import Block, Headline, Plot, Report, Table
from jaxsim.report.validation import label, records

_SIDES = ("before", "after")
_MOST_NAMED = 2


def calibration_report(calibrated: Calibrated) -> Report:
    terms, parts = calibrated.terms, {"held out": calibrated.held_out, "in sample": calibrated.fitted}
    summary = {
        "gpu": calibrated.costs.gpu.name,
        "terms": dict(zip(terms.index, records(terms), strict=True)),
        "held_out": {"method": calibrated.method, **_errors(calibrated.held_out)},
        "in_sample": _errors(calibrated.fitted),
        "notes": calibrated.notes,
    }
    parts = {name: rows for name, rows in parts.items() if len(rows)}
    errors = {f"{name}\n{side}": _sizes(rows, side) for name, rows in parts.items() for side in _SIDES}
    by_metric = pd.DataFrame({heading: sizes.groupby(level=0, sort=False).mean() for heading, sizes in errors.items()})
    rows = [[label(metric), *(f"{x:.2f}".replace("nan", "") for x in row)] for metric, *row in by_metric.itertuples()]
    rows += [["all", *(f"{sizes.mean():.2f}" for sizes in errors.values())]] * (len(rows) > 1)
    name, shown = next(iter(parts.items()))
    blocks: list[Block] = [
        Headline({f"Error {side}, {name}": f"{_sizes(shown, side).mean():.2f}%" for side in _SIDES}),
        _terms_table(terms),
        "Terms that the data cannot tell apart predict loads like these well together, but one alone means little. "
        "Add runs with other lengths, rates or parallel sizes." * any(terms.status == "confounded"),
        Table(["", *errors], rows, "Mean absolute error in %"),
        f"Held out: {calibrated.method}. The costs that are written were fitted to everything.",
        Plot(f"Predicted against measured, {name}", functools.partial(plots.parity, shown, {s: s for s in _SIDES})),
        *(f"Note: {note}" for note in calibrated.notes),
    ]
    count = calibrated.fitted.id.nunique()
    return Report(f"Costs of {summary['gpu']} calibrated on {count:,} run{'s' * (count > 1)}", blocks, summary)


def _sizes(rows: pd.DataFrame, side: str) -> pd.Series:
    return scored(rows, side).set_index("metric").error_percent.abs()


def _errors(rows: pd.DataFrame) -> dict[str, Any]:
    """Mean absolute errors."""
    means = {f"{side}_percent": float(_sizes(rows, side).mean()) if len(rows) else None for side in _SIDES}
    return means | {"rows": records(rows)}


def _terms_table(terms: pd.DataFrame) -> Table:
    rows = []
    for name, *values, status, others in terms[terms.status != "unused"].itertuples():
        unit, factor = ("", 1.0) if not is_time(name) else ("us", 1e6) if max(values) < 1e-4 else ("ms", 1e3)
        before, value, low, high = (f"{factor * each:z.3f}" for each in values)
        named = ", ".join(others[:_MOST_NAMED]) + f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        found = f"cannot be told from {named}" if others else status.replace("weak", "not pinned down")
        rows.append([name + f" ({unit})" * bool(unit), found, before, value, f"{low} to {high}"])
    return Table(["term", "in this data", "before", "after", "95% interval"], rows, "On top of the built-in terms", 2)
