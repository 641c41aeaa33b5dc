"""Measured rows, as the fit takes them: a column for each field of the operator's shape and each size, and `time_s`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsim.costs.pack import OPERATORS, GpuPack, SpecSheet
from jaxsim.costs.pack.precision import peak_flops_per_s
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Work

ByRow = Float[np.ndarray, "rows *columns"]


def shape_columns(operator: str, rows: pd.DataFrame) -> list[str]:
    return [field.name for field in dataclasses.fields(OPERATORS[operator].shape) if field.name in rows]


def shapes(operator: str, rows: pd.DataFrame) -> Iterator[tuple[np.ndarray, Shape, list[np.ndarray]]]:
    """For each combination of precisions: the rows' positions, their shapes as one, and their sizes."""
    columns = shape_columns(operator, rows)
    labels = [column for column in columns if column.endswith("precision")]
    for positions in rows.groupby(labels).indices.values():
        group = rows.iloc[positions]
        fields = {name: group[name].iloc[0] if name in labels else group[name].to_numpy(float) for name in columns}
        sizes = [group[size].to_numpy(float) for size in OPERATORS[operator].sizes]
        yield np.asarray(positions), OPERATORS[operator].shape(**fields), sizes


def by_row(operator: str, rows: pd.DataFrame, function: Callable[..., Any]) -> ByRow:
    """`function(shape, *sizes)`, in the order of the rows."""
    parts = [(positions, function(shape, *sizes)) for positions, shape, sizes in shapes(operator, rows)]
    positions, values = zip(*parts, strict=True)
    return np.concatenate(values)[np.argsort(np.concatenate(positions))]


def work_in_seconds(operator: str, rows: pd.DataFrame, spec: SpecSheet) -> Work:
    """Each term at the GPU's peak rate."""

    def seconds(shape: Shape, *sizes: np.ndarray) -> list[np.ndarray]:
        work = OPERATORS[operator].work(shape, *sizes)
        rates: Any = 1, spec.hbm_bytes_per_s, peak_flops_per_s(shape.kernel_precision, spec)
        widths[:] = [basis.shape[-1] for basis in work]
        return np.concatenate([basis / rate for basis, rate in zip(work, rates, strict=True)], axis=-1)

    widths: list[int] = []
    return Work(*np.split(by_row(operator, rows, seconds), np.cumsum(widths)[:-1], axis=-1))


def predicted_s(pack: GpuPack, operator: str, rows: pd.DataFrame) -> ByRow:
    """What the pack expects each row to measure, with any `other_s` that was timed along with the operator."""
    own_s = by_row(operator, rows, lambda shape, *sizes: pack.time_s(operator, shape, *sizes))
    return own_s + np.asarray(rows.get("other_s", 0.0))
