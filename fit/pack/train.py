"""Fitting one operator's correction with optax."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxsim.costs.pack import OPERATORS, SpecSheet
from jaxsim.costs.pack.correction import Correction, Layers, Range, network
from jaxsim.costs.pack.work import Work
from jaxsim.fit.pack.rows import by_row, shape_columns, shapes, work_in_seconds


class Training(NamedTuple):
    width: int
    steps: int
    weight_decay: float = 0.03
    prior: float = 1e-3

    def for_rows(self, rows: int) -> "Training":
        """A small profile gets fewer steps and a firmer prior, or the network would learn its outliers by heart."""
        return self._replace(steps=1000, prior=0.01) if rows < _FEW_ROWS else self


_TRAINING = {
    "gemm": Training(width=48, steps=8000, weight_decay=0.01, prior=1e-4),
    "prefill": Training(width=48, steps=5000),
    "decode": Training(width=48, steps=5000),
    "mla_prefill": Training(width=12, steps=2000),
    "mla_decode": Training(width=12, steps=2000),
    "moe": Training(width=40, steps=4000, weight_decay=0.3, prior=2e-3),
}

_FEW_ROWS = 1000
_LEARNING_RATE = 0.02
_SHAPES_A_STEP = 128
_ROWS_A_SHAPE = 8
_NOISE = 0.02  # The loss is quadratic in relative errors below this and linear above, so outliers pull little.
_FIRST_GUESS_SHARE = 0.3
_DECIMALS = 3  # Of stored weights.


class _Rows(NamedTuple):
    """Sorted by shape, with times as shares of the measured one."""

    inputs: Float[Array, "rows inputs"]
    work: Work
    other: Float[Array, " rows"]
    log_slack: Float[Array, " rows"]  # A prediction may be this much slower than the row at no cost.
    first_of_shape: Int[Array, " rows"]
    rows_of_shape: Int[Array, " rows"]


def fit_correction(operator: str, rows: pd.DataFrame, spec: SpecSheet) -> Correction:
    """The correction that minimises the relative error on `rows`. The same rows always give the same weights."""
    columns = shape_columns(operator, rows)
    rows = rows.sort_values(columns, ignore_index=True)
    features = by_row(operator, rows, lambda shape, *_: shape.features())
    unfitted = Correction(
        layers=(),
        gpu=spec.name,
        feature_ranges=tuple(zip(features.min(axis=0).tolist(), features.max(axis=0).tolist(), strict=True)),
        measured=_measured_ranges(operator, rows),
    )
    inputs = by_row(operator, rows, lambda shape, *_: unfitted.inputs(shape, shape.kernel_precision))
    time_s, by_shape = rows.time_s.to_numpy(), rows.groupby(columns).time_s
    work = Work(*(basis / time_s[:, None] for basis in work_in_seconds(operator, rows, spec)))
    first_of_shape = np.arange(len(rows)) - by_shape.cumcount().to_numpy()
    other = np.asarray(rows.get("other_s", 0.0)) / time_s
    log_slack = np.log1p(np.asarray(rows.get("cached_s", 0.0)) / time_s)
    data = _Rows(inputs, work, other, log_slack, first_of_shape, by_shape.transform("size").to_numpy())  # type: ignore[arg-type]

    training = _TRAINING[operator].for_rows(len(rows))
    start = _first_layers([inputs.shape[1], training.width, training.width, work.corrections])
    layers = _descend(start, jax.tree.map(_padded, data), len(rows), training)
    return dataclasses.replace(unfitted, layers=tuple(np.asarray(layer, float).round(_DECIMALS) for layer in layers))


def _measured_ranges(operator: str, rows: pd.DataFrame) -> tuple[Range, ...]:
    tables = [
        pd.DataFrame(shape.dimensions() | dict(zip(OPERATORS[operator].sizes, sizes, strict=True))).assign(
            time_s=rows.time_s.to_numpy()[positions], precision=shape.kernel_precision
        )
        for positions, shape, sizes in shapes(operator, rows)
    ]
    ends = pd.concat(tables).melt("precision").groupby(["precision", "variable"]).value.agg(["min", "max"])
    return tuple(Range(*row) for row in ends.reset_index().to_numpy().tolist())


def _padded(column: np.ndarray) -> np.ndarray:
    """Single precision, and a power of 4 rows so that a few compilations serve every fit."""
    padded = np.zeros((4 ** max((len(column).bit_length() + 1) // 2, 7), *column.shape[1:]), column.dtype.kind + "4")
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
    error -= error.clip(0, data.log_slack[picked])
    # A term that a shape's rows do not pin down follows the other shapes, and failing that its first guess.
    spread = corrections.var(axis=0).mean() + _FIRST_GUESS_SHARE * (corrections**2).mean()
    return jnp.sqrt(error**2 + _NOISE**2).mean() + prior * spread


@jax.jit
def _descend(layers: Layers, data: _Rows, rows: int, training: Training) -> Layers:
    by_percent = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, warmup_steps=5, decay_steps=100)
    optimiser = optax.adamw(
        lambda count: jnp.float32(by_percent(100 * count / training.steps)), b2=0.99, weight_decay=training.weight_decay
    )

    def step(count: Array, carry: Any) -> Any:
        layers, state = carry
        key = jax.random.fold_in(jax.random.key(0), count)
        draws = jax.random.uniform(key, (_SHAPES_A_STEP, 1 + _ROWS_A_SHAPE), jnp.float32)
        leader = (draws[:, :1] * rows).astype(jnp.int32)
        picked = data.first_of_shape[leader] + (draws[:, 1:] * data.rows_of_shape[leader]).astype(jnp.int32)
        updates, state = optimiser.update(jax.grad(_loss)(layers, data, picked, training.prior), state, layers)
        return optax.apply_updates(layers, updates), state

    return jax.lax.fori_loop(0, training.steps, step, (layers, optimiser.init(layers)))[0]
