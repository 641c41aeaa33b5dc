"""Measured rows, as the fit takes them: a column for each field of the shape, for each size, and for `time_s`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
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


def by_row(operator: str, rows: pd.DataFrame, function: Callable[..., Any]) -> Any:
    """`function(shape, *sizes)`, which gives an array or a tuple of them, in the order of the rows."""
    parts = [(positions, function(shape, *sizes)) for positions, shape, sizes in shapes(operator, rows)]
    positions, values = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(positions))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *values)


def work_in_seconds(operator: str, rows: pd.DataFrame, spec: SpecSheet) -> Work:
    """Each term at the GPU's peak rate."""

    def seconds(shape: Shape, *sizes: np.ndarray) -> Work:
        work = OPERATORS[operator].work(shape, *sizes)
        rates: Any = 1, 1, spec.hbm_bytes_per_s, peak_flops_per_s(shape.kernel_precision, spec)
        return Work(
            *(np.broadcast_to(b / rate, (len(sizes[0]), b.shape[-1])) for b, rate in zip(work, rates, strict=True))
        )

    return by_row(operator, rows, seconds)


def roofline_s(work_s: Work) -> ByRow:
    """From `work_in_seconds`."""
    return np.maximum(work_s.bytes[:, 0], work_s.flops[:, 0])


def predicted_s(pack: GpuPack, operator: str, rows: pd.DataFrame) -> ByRow:
    """What the pack expects each row to measure, with any `other_s` that was timed along with the operator."""
    own_s = by_row(operator, rows, lambda shape, *sizes: pack.time_s(operator, shape, *sizes))
    return own_s + np.asarray(rows.get("other_s", 0.0))
