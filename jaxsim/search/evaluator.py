"""Designs in, exact metrics out."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsim.errors import InputError
from jaxsim.event_loop import on_chosen_device
from jaxsim.search.devices import single_threaded_blas
from jaxsim.search.outcomes import Columns, Outcomes
from jaxsim.search.serving_designs import ServingDesigns
from jaxsim.search.settings import SETTING_BEHIND, SETTINGS, checked_value, gpu_of
from jaxsim.search.study import Study
from jaxsim.search.training_designs import TrainingDesigns
from jaxsim.specs import load_model

_OVERLOADED = "It is overloaded: its queue grows without end, so it keeps its latencies only while the load is short."


class Evaluator:
    """Simulates designs of one study on all cores or devices, and keeps what they share from call to call.

    An accelerator's batches are sized for the `expected` number of designs.
    """

    def __init__(self, study: Study, expected: int = 64) -> None:
        self.study = study
        # A misspelt name is a mistake in the study, and not an invalid design.
        for name, load in ("model", load_model), ("gpu", gpu_of), ("prefill_gpu", gpu_of), ("decode_gpu", gpu_of):
            for value in study.values(name):
                if isinstance(value, str):
                    load(study.resolved(name, value))
        self._designs = ServingDesigns(study, expected) if study.kind == "serving" else TrainingDesigns(study)
        # The designs in one call that keep every core or device busy, and the most that are worth giving it.
        self.least, self.most = self._designs.least, self._designs.most

    def __call__(self, designs: Any) -> pd.DataFrame:
        """`designs` is anything that makes a DataFrame with a column for each variable.

        Each row has the variables, whether the design is `feasible`, the metrics, and a `reason` that is empty unless
        the design is invalid or requests fail on it. If no design is valid, there are no metrics.
        """
        designs = pd.DataFrame(designs)
        return self.table({name: designs[name].to_numpy() for name in designs}, len(designs))

    def table(self, designs: Columns, count: int) -> pd.DataFrame:
        designs, outcomes, feasible = self._evaluate(designs, count)
        metrics = {name: _masked(values, ~outcomes.has_metrics) for name, values in outcomes.metrics.items()}
        return pd.DataFrame(designs | {"feasible": feasible} | metrics | {"reason": outcomes.reasons}, copy=False)

    def rows(self, designs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The same in plain values, which is faster for a few designs. An invalid one has no metrics."""
        given = {name: np.array([design[name] for design in designs], object) for name in next(iter(designs), {})}
        columns, outcomes, feasible = self._evaluate(given, len(designs))
        always = {name: values.tolist() for name, values in columns.items()}
        always |= {"feasible": feasible.tolist(), "reason": outcomes.reasons.tolist()}
        whole = always | {name: values.tolist() for name, values in outcomes.metrics.items()}
        rows = [
            {name: values[row] for name, values in (whole if has_metrics else always).items()}
            for row, has_metrics in enumerate(outcomes.has_metrics)
        ]
        for name in SETTING_BEHIND.keys() & outcomes.metrics.keys():  # Only some of the GPUs may have a price.
            for row in np.flatnonzero(np.isnan(outcomes.metrics[name])):
                rows[row].pop(name, None)
        return rows

    def build(self, design: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The deployment, workload and SLO; or the job, the given fields of its layout, and the prices."""
        return self._designs.build(design)

    def call(self, design: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """For a serving design, the pure function that gives its metrics, and its arguments."""
        assert isinstance(self._designs, ServingDesigns)
        return self._designs.call(design)

    def _evaluate(self, designs: Columns, count: int) -> tuple[Columns, Outcomes, np.ndarray]:
        if count and (missing := [name for name in self.study.variables if name not in designs]):
            raise InputError(f"The designs lack {', '.join(missing)}. Give a value for each variable of the study.")
        designs = {name: self._typed(name, designs.get(name, np.zeros(0))) for name in self.study.variables}
        with single_threaded_blas():
            outcomes = on_chosen_device(self._designs.__call__)(designs, count)
        for name in designs:  # Such as a training layout's degrees, which come back as they were given.
            outcomes.metrics.pop(name, None)
        feasible = ~outcomes.has_reason
        if outcomes.metrics:
            columns = designs | outcomes.metrics
            for metric, _ in self.study.objectives:
                if isinstance(metric, str):
                    self._numbers(columns, metric)
            for metric, bound in self.study.constraints.items():
                values = self._numbers(columns, metric)
                feasible &= (values >= bound.min) & (values <= bound.max)
            if self.study.limits_latency and "overloaded" in columns:
                outcomes.refuse(np.flatnonzero(feasible & columns["overloaded"]), _OVERLOADED)
                feasible &= ~columns["overloaded"]
        return designs, outcomes, feasible

    def _typed(self, name: str, values: np.ndarray) -> np.ndarray:
        setting = SETTINGS[self.study.kind][name]
        dtype = np.dtype(object if setting.type is str else setting.type)
        if values.dtype == dtype:
            return values
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return np.array([checked_value(name, setting, value) for value in distinct], dtype)[codes]

    def _numbers(self, columns: Columns, metric: str) -> Any:
        names = [name for name, values in columns.items() if values.dtype != object]
        if metric in names:
            return columns[metric]
        if isinstance(self.study.fixed.get(metric), int | float):
            return self.study.fixed[metric]
        nearest = difflib.get_close_matches(metric, names, n=1)
        remedy = f"Did you mean {nearest[0]}? " if nearest else ""
        if ("goodput" in metric or "slo" in metric) and "request_goodput" not in names:
            remedy = 'Goodput needs an SLO, such as goodput = ["ttft:500"]. '
        if metric == "total_cost_usd" and self.study.kind == "training":
            remedy = "The total cost needs a GPU's price, gpu-usd. "
        raise InputError(f"This study has no metric {metric}. {remedy}It has {', '.join(names)}.")


def _masked(values: np.ndarray, missing: np.ndarray) -> Any:
    """Whole numbers stay whole beside an invalid design's gaps."""
    if values.dtype.kind in "ib":
        return (pd.arrays.IntegerArray if values.dtype.kind == "i" else pd.arrays.BooleanArray)(values, missing)
    return pd.array(np.where(missing, None, values), "string") if values.dtype == object else values  # type: ignore[call-overload]
