"""Non-negative least squares on relative error, by projected gradient descent with optax."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs import MonotoneCost
from jaxsim.costs.monotone import Basis

_Cost = TypeVar("_Cost", bound=MonotoneCost)

_STEPS = 3000
# Problems are padded with zeros, so that a few compilations serve them all.
_LEAST_ROWS = 512
_COLUMN_BUCKET = 80

UNFITTED: Any = np.zeros(0)  # The weights of a module that is needed only for its basis.


def fit_weights(
    module: _Cost, basis: Basis, time_s: Float[np.ndarray, " rows"], importance: Float[ArrayLike, "*#rows"] = 1.0
) -> _Cost:
    """`module` with the weights that bring `basis @ weights` nearest to `time_s`, in mean squared relative error."""
    rows, functions = basis.shape
    row_scale = np.sqrt(np.broadcast_to(importance, rows))
    system = np.zeros((max(_LEAST_ROWS, 2 ** rows.bit_length()), (functions // _COLUMN_BUCKET + 1) * _COLUMN_BUCKET))
    system[:rows, :functions] = basis * (row_scale / time_s)[:, None]
    system[:rows, -1] = row_scale
    weights = _descend(_column_products(system))
    on_host: Any = np.asarray(weights)[:functions]  # JAX would compile anew for every fold's shapes.
    return dataclasses.replace(module, weights=on_host)


@jax.jit
def _column_products(system: Float[Array, "rows columns"]) -> Float[Array, "columns columns"]:
    # Not with NumPy, whose BLAS threads spin: on a busy machine that made the whole fit five times slower.
    return system.T @ system


@jax.jit
def _descend(products: Float[Array, "columns columns"]) -> Float[Array, " columns-1"]:
    """The weights of at least 0 that best sum the other columns to the last, by Nesterov's method (FISTA)."""
    # Functions differ in size by many orders. Scaled to unit norm, one step length suits them all.
    norms = jnp.sqrt(jnp.diag(products)[:-1])
    scales = jnp.where(norms > 0, 1 / norms, 0)
    gram, target = products[:-1, :-1] * jnp.outer(scales, scales), products[-1, :-1] * scales
    optimiser = optax.sgd(1 / gram.sum(axis=1).max())  # A row sum bounds the largest curvature.
    start = jnp.zeros_like(target)
    state = optimiser.init(start)

    def step(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, ahead, streak = carry
        updates, _state = optimiser.update(gram @ ahead - target, state)
        moved = optax.projections.projection_non_negative(optax.apply_updates(ahead, updates))
        streak = jnp.where((ahead - moved) @ (moved - weights) > 0, 0.0, streak + 1)  # Restart on going uphill.
        return moved, optax.incremental_update(moved, weights, 1 + streak / (streak + 3)), streak

    return jax.lax.fori_loop(0, _STEPS, step, (start, start, jnp.zeros(())))[0] * scales
