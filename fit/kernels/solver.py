"""Non-negative least squares on relative error, by projected gradient descent with Optax."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxsim.arrays import next_power_of_two
from jaxsim.costs import MonotoneCost

_Cost = TypeVar("_Cost", bound=MonotoneCost)

UNFITTED: Any = np.zeros(0)  # The weights of a module that is needed only for its basis.

_STEPS = 3000
_MOMENTUM = 0.99
# Problems are padded with zeros, so that a few compilations serve them all.
_LEAST_ROWS = 512
_COLUMN_BUCKET = 80


def fit_weights(
    module: _Cost,
    basis: Float[np.ndarray, "rows functions"],
    time_s: Float[np.ndarray, " rows"],
    importance: Float[ArrayLike, "*#importance"] = 1.0,
) -> _Cost:
    """Fit a monotone module's weights, by least squares on the relative error.

    Args:
        module: The module, whose weights are ignored.
        basis: Its functions at the measured sizes.
        time_s: The measured times.
        importance: The weight of each row's squared error, or one for all.

    Returns:
        `module` with the weights of at least 0 that bring `basis @ weights` nearest to `time_s`.
    """
    rows, functions = basis.shape
    row_scale = np.sqrt(np.broadcast_to(importance, rows))
    system = np.zeros(
        (max(_LEAST_ROWS, next_power_of_two(rows + 1)), (functions // _COLUMN_BUCKET + 1) * _COLUMN_BUCKET)
    )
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
    """The weights of at least 0 that best sum the other columns to the last, by descent with Nesterov momentum."""
    # Functions differ in size by many orders. Scaled to unit norm, one step length suits them all.
    norms = jnp.sqrt(jnp.diag(products)[:-1])
    scales = jnp.where(norms > 0, 1 / norms, 0)
    gram, target = products[:-1, :-1] * jnp.outer(scales, scales), products[-1, :-1] * scales
    largest_curvature = gram.sum(axis=1).max()  # A row sum bounds it.
    optimiser = optax.sgd(1 / largest_curvature, _MOMENTUM, nesterov=True)

    def step(_: Any, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        weights, state = carry
        updates, state = optimiser.update(gram @ weights - target, state)
        return optax.projections.projection_non_negative(optax.apply_updates(weights, updates)), state

    start = jnp.zeros_like(target)
    weights, _ = jax.lax.fori_loop(0, _STEPS, step, (start, optimiser.init(start)))
    return weights * scales
