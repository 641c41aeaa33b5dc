"""Fitting the shipped calibration to a table of benchmarks, and finding the error to expect from it."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from jaxsim.costs import Calibration
from jaxsim.costs.servers import EVERY_HOST, ErrorSpread, ServerFit
from jaxsim.errors import InputError
from jaxsim.fit.calibration import Case, Estimate, Noise, ServingModel, Statistics, Term, fit_terms
from jaxsim.fit.calibration.solver import Rows, Slopes
from jaxsim.fit.calibration.terms import Changes, is_time
from jaxsim.fit.points.predict import predict_points
from jaxsim.fit.points.read import DEGREES, DEPLOYMENT, LOAD, METRICS, row_digests
from jaxsim.fit.points.setup import Point, set_up_points
from jaxsim.fit.points.terms import START, terms_for

LEFT_OUT = {"deployment": list(DEPLOYMENT), "model": ["model"]}

_NOISE = {"mean_ttft_ms": 0.12, "mean_tpot_ms": 0.04}  # Mostly the flags and versions that the table leaves out.
_STRAY = 2.0  # In units of noise. Further out, a row is more likely of another server than a guide to this one.
_ROWS_A_DEPLOYMENT = 15  # More than these only repeat its errors, and share their weight.
_MOST_STEPS = 6
_DIGITS = 4


@dataclasses.dataclass(frozen=True)
class _Weighted:
    """A model whose rows count for less the further they stray, so that a wild one has next to no pull."""

    residuals: Callable[[Changes], Rows]
    slopes: Callable[[Changes], Slopes]
    usual: Noise

    def noise(self, residuals: Rows) -> Noise:
        return Noise(self.usual.scale, self.usual.weight / np.hypot(1, residuals / (_STRAY * self.usual.scale)))


def fit_servers(
    table: pd.DataFrame, progress: Callable[[str], None] = lambda _: None
) -> tuple[ServerFit, dict[str, pd.DataFrame]]:
    """The fit to all rows, and `predict_points` with each of `LEFT_OUT` left out in turn and with no calibration.

    A fold is fitted to the tangent of the simulator at the whole fit, and its held-out rows are then simulated.
    """
    points = set_up_points(table)
    if refused := [point for point in points if point.reason]:
        raise InputError(f"Cannot fit to {refused[0].id}: {refused[0].reason} Leave that row out.")
    if not set(METRICS) <= set(table) or table[list(METRICS)].isna().any(axis=None):
        raise InputError(f"The shipped calibration is fitted to {' and '.join(METRICS)}. Give both for every row.")
    terms = terms_for({group for point in points for group in point.groups})
    started, measured = recalibrated(points, lambda _: Calibration(**START)), table[list(METRICS)].to_numpy()
    cases = [
        Case(point.deployment, point.workload, Statistics(dict(zip(METRICS, row, strict=True)), _NOISE), point.groups)
        for point, row in zip(started, measured, strict=True)
        if point.deployment is not None and point.workload is not None
    ]
    rows = table.groupby(list(DEPLOYMENT)).id.transform("size").to_numpy()
    weight = np.repeat(np.minimum(_ROWS_A_DEPLOYMENT / rows, 1), len(METRICS))
    usual, model = Noise(np.tile([_NOISE[name] for name in METRICS], len(table)), weight), ServingModel(cases, terms)
    whole = fit_terms(
        terms,
        _Weighted(model.residuals, model.slopes, usual),
        most_steps=_MOST_STEPS,
        on_step=lambda step: progress(f"Step {step}"),
    )
    predictions = {name: _held_out(table, points, terms, whole, usual, key) for name, key in LEFT_OUT.items()}
    errors = {name: error_spreads(predicted) for name, predicted in predictions.items()}
    predictions["uncalibrated"] = predict_points(table, recalibrated(points, lambda _: Calibration()))
    return ServerFit(
        _by_group(terms, whole.changes), errors, _measured(table, points), " ".join(row_digests(table))
    ), predictions


def error_spreads(predictions: pd.DataFrame) -> dict[str, ErrorSpread]:
    """By metric, of the rows of `predict_points`."""
    percent = 100 * (predictions.predicted / predictions.measured - 1).abs()
    return {
        str(metric): ErrorSpread(*errors.quantile([0.5, 0.9]).round(1).tolist())
        for metric, errors in percent.groupby(predictions.metric.to_numpy())
    }


def recalibrated(points: Sequence[Point], calibration_of: Callable[[tuple[str, ...]], Calibration]) -> list[Point]:
    """Each under the calibration for its groups. Those that shared a deployment still do."""
    shared = {id(point.deployment): point for point in points}
    changed = {
        key: point.deployment and point.deployment.replace(calibration=calibration_of(point.groups))
        for key, point in shared.items()
    }
    return [point._replace(deployment=changed[id(point.deployment)]) for point in points]


def _held_out(
    table: pd.DataFrame, points: list[Point], terms: list[Term], whole: Estimate, usual: Noise, key: list[str]
) -> pd.DataFrame:
    folds = []
    for held in table.groupby(key).indices.values():
        trains = np.repeat(~np.isin(np.arange(len(table)), held), len(METRICS))
        tangent = _Weighted(whole.tangent.residuals, whole.tangent.slopes, usual._replace(weight=usual.weight * trains))
        fit = ServerFit(_by_group(terms, fit_terms(terms, tangent, most_steps=100).changes), {}, {}, "")
        folds.append(predict_points(table.iloc[held], recalibrated([points[row] for row in held], fit.calibration)))
    return pd.concat(folds).sort_index(kind="stable")


def _by_group(terms: list[Term], changes: Changes) -> dict[str, dict[str, float]]:
    by_group: dict[str, dict[str, float]] = {}
    for ((field,), _, group, _), change in zip(terms, changes, strict=True):
        start = START.get(field, 0.0) * (group == EVERY_HOST)
        value = start + change if is_time(field) else math.exp(change)
        by_group.setdefault(str(group), {})[field] = float(f"{value:.{_DIGITS}g}")
    return by_group


def _measured(table: pd.DataFrame, points: list[Point]) -> dict[str, list]:
    deployments = [point.deployment for point in points if point.deployment is not None]
    return {
        "model": sorted({each.model.name for each in deployments}),
        "gpu": sorted({each.hardware.gpu.name for each in deployments}),
        "kernels": sorted({each.shard.server_groups[-1] for each in deployments if each.shard.server_groups}),
        **{name: table[name].agg(["min", "max"]).tolist() for name in (*DEGREES, *LOAD)},
    }
