"""The metrics of many designs, as columns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsim.errors import InputError

Columns = dict[str, np.ndarray]
Index = Int[np.ndarray, " designs"]


class Outcomes:
    """A design that was simulated has metrics. One that was refused, or on which requests failed, has a reason."""

    def __init__(self, count: int) -> None:
        self.metrics: Columns = {}
        self.reasons = np.full(count, "", object)
        self.has_reason, self.has_metrics = np.zeros(count, bool), np.zeros(count, bool)

    def record(self, index: Any, metrics: Mapping[str, np.ndarray]) -> None:
        for name, values in metrics.items():
            if name not in self.metrics:
                self.metrics[name] = np.full(len(self.reasons), np.nan if values.dtype == float else 0, values.dtype)
            self.metrics[name][index] = values
        self.has_metrics[index] = True

    def refuse(self, index: Any, reason: Any) -> None:
        """The first reason given for a design stays."""
        self.reasons[index] = np.where(self.has_reason[index], self.reasons[index], np.asarray(reason, object))
        self.has_reason[index] = True

    def check(self, index: Index, values: np.ndarray, check: Callable[[Any], Any]) -> None:
        """Refuse the designs in `index` for whose value `check` raises. The numbers that pass must be an interval."""
        is_constant = not values.strides[0]
        codes, distinct = pd.factorize(values[:1] if is_constant else values[index], sort=True, use_na_sentinel=False)
        refusals = np.full(len(distinct), "", object)
        for places in (range(len(distinct)), range(len(distinct) - 1, 0, -1)):
            for place in places:
                try:
                    check(distinct[place : place + 1].tolist()[0])
                except InputError as error:
                    refusals[place] = str(error)
                else:
                    if values.dtype != object:
                        break
        if any(refusals):
            codes = np.broadcast_to(codes, index.shape)
            refused = (refusals != "")[codes]
            self.refuse(index[refused], refusals[codes[refused]])


def numbered(columns: list[np.ndarray], count: int) -> tuple[Index, Index]:
    """The number of each row among the distinct ones, and a row that has each number."""
    numbers = np.zeros(count, int)
    for column in columns:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    examples = np.zeros(numbers.max(initial=-1) + 1, int)
    examples[numbers] = np.arange(count)
    return numbers, examples


def groups(columns: list[np.ndarray], count: int) -> Iterator[Index]:
    """The rows that are alike in all columns."""
    numbers, examples = numbered(columns, count)
    order = np.argsort(numbers.astype(np.min_scalar_type(len(examples))), kind="stable")
    yield from np.split(order, np.cumsum(np.bincount(numbers)))[:-1]
