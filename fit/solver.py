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
_SIZE_BUCKET = 80  # Problems are padded to a multiple of this, so that a few compilations serve them all.

UNFITTED: Any = np.zeros(0)  # The weights of a module that is needed only for its basis.


def fit_weights(
    module: _Cost, basis: Basis, time_s: Float[np.ndarray, " rows"], importance: Float[ArrayLike, "*#rows"] = 1.0
) -> _Cost:
    """`module` with the weights that bring `basis @ weights` nearest to `time_s`, in mean squared relative error."""
    row_scale = np.sqrt(np.broadcast_to(importance, time_s.shape))
    relative = basis * (row_scale / time_s)[:, None]
    gram, target = relative.T @ relative, row_scale @ relative
    # Functions differ in size by many orders. Scaled to unit norm, one step length suits them all.
    norms = np.sqrt(np.diag(gram))
    scales = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    padding = (0, -len(scales) % _SIZE_BUCKET)
    scaled = _descend(np.pad(gram * np.outer(scales, scales), padding), np.pad(target * scales, padding))
    return dataclasses.replace(module, weights=np.asarray(scaled)[: len(scales)] * scales)


@jax.jit
def _descend(gram: Float[Array, "n n"], target: Float[Array, " n"]) -> Float[Array, " n"]:
    """Minimise `w @ gram @ w / 2 - target @ w` over `w >= 0`, with Nesterov's momentum and restarts (FISTA)."""
    optimiser = optax.sgd(1 / gram.sum(axis=1).max())  # A row sum bounds the largest curvature.
    start = jnp.zeros_like(target)
    state = optimiser.init(start)

    def step(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, ahead, streak = carry
        updates, _state = optimiser.update(gram @ ahead - target, state)
        moved = optax.projections.projection_non_negative(optax.apply_updates(ahead, updates))
        streak = jnp.where((ahead - moved) @ (moved - weights) > 0, 0.0, streak + 1)  # Restart on going uphill.
        return moved, optax.incremental_update(moved, weights, 1 + streak / (streak + 3)), streak

    return jax.lax.fori_loop(0, _STEPS, step, (start, start, jnp.zeros(())))[0]
