"""Fitting one operator's correction with optax."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxsim.costs.pack import OPERATORS, SpecSheet
from jaxsim.costs.pack.correction import Correction, Layers, network
from jaxsim.costs.pack.work import Work
from jaxsim.fit.pack.rows import by_row, shape_columns, shapes, work_in_seconds


class Training(NamedTuple):
    width: int
    steps: int
    learning_rate: float = 0.02
    weight_decay: float = 0.01
    prior: float = 1e-4  # Pulls each term to its first guess, so that a term that no row needs stays plausible.


TRAINING = {
    "gemm": Training(width=48, steps=3000),
    "prefill": Training(width=40, steps=3000),
    "decode": Training(width=40, steps=3000),
    "mla_prefill": Training(width=12, steps=1000),
    "mla_decode": Training(width=12, steps=1000),
    "moe": Training(width=40, steps=3000),
}

_SHAPES_A_STEP = 128
_ROWS_A_SHAPE = 8
_NOISE = 0.02  # The loss is quadratic in relative errors below this and linear above, so outliers pull little.
_DECIMALS = 3  # Of stored weights.


class _Rows(NamedTuple):
    """Sorted by shape, with times as shares of the measured one."""

    inputs: Float[Array, "rows inputs"]
    work: Work
    other: Float[Array, " rows"]
    first_of_shape: Int[Array, " rows"]
    rows_of_shape: Int[Array, " rows"]


def fit_correction(operator: str, rows: pd.DataFrame, spec: SpecSheet) -> Correction:
    """The correction that minimises the relative error on `rows`. The same rows always give the same weights."""
    columns = shape_columns(operator, rows)
    rows = rows.sort_values(columns, ignore_index=True)
    features = by_row(operator, rows, lambda shape, *_: shape.features())
    numbers = rows[[*columns, *OPERATORS[operator].sizes]].select_dtypes("number")
    unfitted = Correction(
        layers=(),
        gpu=spec.name,
        precisions=tuple(sorted({shape.kernel_precision for _, shape, _ in shapes(operator, rows)})),
        feature_ranges=tuple(zip(features.min(axis=0).tolist(), features.max(axis=0).tolist(), strict=True)),
        measured=tuple((name, float(numbers[name].min()), float(numbers[name].max())) for name in numbers),
    )
    inputs = by_row(operator, rows, lambda shape, *_: unfitted.inputs(shape, shape.kernel_precision))
    time_s, by_shape = rows.time_s.to_numpy(), rows.groupby(columns).time_s
    work = Work(*(basis / time_s[:, None] for basis in work_in_seconds(operator, rows, spec)))
    first_of_shape = np.arange(len(rows)) - by_shape.cumcount().to_numpy()
    other = np.asarray(rows.get("other_s", 0.0)) / time_s
    data = _Rows(inputs, work, other, first_of_shape, by_shape.transform("size").to_numpy())  # type: ignore[arg-type]

    training = TRAINING[operator]
    start = _first_layers([inputs.shape[1], training.width, training.width, work.corrections])
    layers = _descend(start, jax.tree.map(_padded, data), len(rows), training)
    return dataclasses.replace(unfitted, layers=tuple(np.asarray(layer, float).round(_DECIMALS) for layer in layers))


def _padded(column: np.ndarray) -> np.ndarray:
    """Single precision, and a power of 4 rows so that a few compilations serve every fit."""
    padded = np.zeros((4 ** ((len(column).bit_length() + 1) // 2), *column.shape[1:]), column.dtype.kind + "4")
    padded[: len(column)] = column
    return padded


def _first_layers(widths: list[int]) -> Layers:
    random = np.random.default_rng(0)
    layers = [random.normal(0, inputs**-0.5, (inputs + 1, outputs)) for inputs, outputs in itertools.pairwise(widths)]
    layers[-1] *= 0.01  # Start at the first guesses.
    return tuple(layer.astype(np.float32) for layer in layers)


def _loss(layers: Layers, data: _Rows, picked: Int[Array, "shapes rows"], prior: float) -> Float[Array, ""]:
    corrections = network(layers, data.inputs[picked[:, :1]])  # Once for each shape, which is most of the work.
    work = Work(*(basis[picked] for basis in data.work))
    error = jnp.log(work.time_s(corrections, 1.0, 1.0) + data.other[picked])
    return jnp.sqrt(error**2 + _NOISE**2).mean() + prior * (corrections**2).mean()


@functools.partial(jax.jit, static_argnames="training")
def _descend(layers: Layers, data: _Rows, rows: int, training: Training) -> Layers:
    schedule = optax.warmup_cosine_decay_schedule(0, training.learning_rate, training.steps // 20, training.steps)
    optimiser = optax.adamw(lambda step: jnp.float32(schedule(step)), b2=0.99, weight_decay=training.weight_decay)

    def step(carry: Any, draws: Float[Array, "shapes 1+rows"]) -> tuple[Any, None]:
        layers, state = carry
        leader = (draws[:, :1] * rows).astype(jnp.int32)
        picked = data.first_of_shape[leader] + (draws[:, 1:] * data.rows_of_shape[leader]).astype(jnp.int32)
        updates, state = optimiser.update(jax.grad(_loss)(layers, data, picked, training.prior), state, layers)
        return (optax.apply_updates(layers, updates), state), None

    draws = jax.random.uniform(jax.random.key(0), (training.steps, _SHAPES_A_STEP, 1 + _ROWS_A_SHAPE), jnp.float32)
    return jax.lax.scan(step, (layers, optimiser.init(layers)), draws)[0][0]
