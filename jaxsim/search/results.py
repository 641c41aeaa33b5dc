"""The results of many designs as columns, and grouping the designs that are alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsim.errors import InputError

Columns = dict[str, np.ndarray]  # By the name of a setting or a metric, with an element for each design.
Index = Int[np.ndarray, " _"]  # Row numbers.


class DesignResults:
    """Results that are filled in as designs finish, in any order.

    A design that was simulated has metrics. One that was refused, or on which requests failed, has a reason.
    """

    def __init__(self, count: int) -> None:
        self.metrics: Columns = {}
        self.reasons = np.full(count, "", object)
        self.has_reason, self.has_metrics = np.zeros(count, bool), np.zeros(count, bool)

    def record(self, index: Any, metrics: Mapping[str, np.ndarray]) -> None:
        """Store the metrics of the designs in `index`."""
        for name, values in metrics.items():
            if name not in self.metrics:
                self.metrics[name] = np.full(len(self.reasons), np.nan if values.dtype == float else 0, values.dtype)
            self.metrics[name][index] = values
        self.has_metrics[index] = True

    def refuse(self, index: Any, reason: Any) -> None:
        """Give the designs in `index` one reason, or one each. The first reason given for a design stays."""
        self.reasons[index] = np.where(self.has_reason[index], self.reasons[index], np.asarray(reason, object))
        self.has_reason[index] = True

    def check(self, index: Index, values: np.ndarray, check: Callable[[Any], Any]) -> None:
        """Refuse the designs in `index` for whose value `check` raises an `InputError`.

        The numbers that pass must form an interval, since they are checked only from each end until one passes.
        """
        to_check = values[:1] if is_constant(values) else values[index]
        codes, distinct = pd.factorize(to_check, sort=True, use_na_sentinel=False)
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
            by_design = np.broadcast_to(codes, index.shape)
            refused = (refusals != "")[by_design]
            self.refuse(index[refused], refusals[by_design[refused]])


def constant_column(value: Any, count: int) -> np.ndarray:
    """One value for all designs, which takes no memory."""
    return np.broadcast_to(np.array(value, object if isinstance(value, str) else None), count)


def is_constant(column: np.ndarray) -> bool:
    """Whether `constant_column` made it."""
    return column.strides[0] == 0


def factorize_rows(columns: list[np.ndarray], count: int) -> tuple[Index, Index]:
    """Number the distinct rows of `columns`. Returns each row's number, and a row that has each number."""
    numbers = np.zeros(count, int)
    for column in columns:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    examples = np.zeros(numbers.max(initial=-1) + 1, int)
    examples[numbers] = np.arange(count)
    return numbers, examples


def group_rows(columns: list[np.ndarray], count: int) -> Iterator[Index]:
    """Each set of rows that are alike in all `columns`."""
    numbers, examples = factorize_rows(columns, count)
    order = np.argsort(numbers.astype(np.min_scalar_type(len(examples))), kind="stable")
    yield from np.split(order, np.cumsum(np.bincount(numbers)))[:-1]
