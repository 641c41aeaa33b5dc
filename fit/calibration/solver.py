"""Finding the most probable terms, under a Gaussian prior and a robust loss, by damped Gauss-Newton steps.

The simulator's values jump a little whenever a request moves to another step, while its slopes follow the trend. So the
slopes only propose a step, and the exact loss accepts or shortens it. Near the optimum those jumps are larger than
what a step can gain, and the lowest loss is only the luckiest. There the proposals of several exact runs are averaged.

SciPy's `least_squares` can stand in for the whole descent or for `_least_loss`, but takes longer in both.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import lsq_linear
from threadpoolctl import threadpool_limits

from jaxsim.fit.calibration.terms import Changes, Term

Rows = Float[np.ndarray, " rows"]
Slopes = Float[np.ndarray, "rows terms"]

_BEND = 1.5  # In units of noise: where the pseudo-Huber loss turns from a parabola to a line.
_FRACTIONS = (1.0, 0.5, 0.25, 0.1)  # Of a proposed step, tried in turn.
_LONGEST_STEP = 4.0  # In prior standard deviations.
_SMALL_GAIN = 0.05  # In log probability.
_ROUGHNESS = 0.01  # As a share of the loss: a smaller gain may be luck.
_AVERAGED, _WORST_AVERAGE = 8, 1.5  # An average whose loss is more times the descent's than this is dropped.
_REWEIGHTINGS, _SMALL_STEP = 50, 1e-3  # They end sooner at a step of so few prior standard deviations.


class Noise(NamedTuple):
    """How much to believe each residual."""

    scale: Rows  # The usual size of each residual.
    weight: Rows  # What each counts for: less than 1 where neighbours repeat one another, and 0 to leave it out.
    is_bound: Bool[np.ndarray, " rows"] | bool = False  # Only a lower bound was measured.

    def counted(self, residuals: Rows) -> Rows:
        """The weights, without those of bounds that the prediction is past."""
        return self.weight * ~(self.is_bound & (residuals >= 0))


@runtime_checkable
class Model(Protocol):
    """What the solver fits: residuals as a function of the terms' changes."""

    def residuals(self, changes: Changes) -> Rows:
        """Logarithms of predicted over measured."""

    def slopes(self, changes: Changes) -> Slopes:
        """The Jacobian of the residuals."""

    def noise(self, residuals: Rows) -> Noise:
        """The noise to assume of these residuals."""


class LinearModel(NamedTuple):
    """A model's tangent at `origin`. Fitting it takes no simulation, which suits many folds of one table."""

    origin: Changes
    at_origin: Rows
    jacobian: Slopes
    fixed_noise: Noise

    def residuals(self, changes: Changes) -> Rows:
        return self.at_origin + self.jacobian @ (changes - self.origin)

    def slopes(self, changes: Changes) -> Slopes:
        return self.jacobian

    def noise(self, residuals: Rows) -> Noise:
        return self.fixed_noise


class Estimate(NamedTuple):
    """What the solver found."""

    changes: Changes
    covariance: Float[np.ndarray, "terms terms"]  # Of the posterior, by Laplace's approximation.
    tangent: LinearModel  # Exact residuals at `changes`, with the last slopes.
    steps: int


@threadpool_limits.wrap(limits=1, user_api="blas")  # On matrices this small, threads only spin.
def fit_terms(
    terms: Sequence[Term], model: Model, *, most_steps: int = 12, on_step: Callable[[int], None] = lambda _: None
) -> Estimate:
    """Find the most probable changes of `terms`, starting from none.

    Each step takes the model's slopes once and its residuals up to four times, and tells `on_step` its number.
    """
    spread, least = np.array([each.spread for each in terms]), np.array([each.least for each in terms])
    changes = np.zeros(len(terms))
    residuals = model.residuals(changes)
    for steps in range(1, most_steps + 1):
        on_step(steps)
        noise = model.noise(residuals)
        tangent = LinearModel(changes, residuals, model.slopes(changes), noise)
        step = _least_loss(tangent, spread, least) - changes
        step /= max(1.0, np.abs(step / spread).max() / _LONGEST_STEP)
        loss, gain = _loss(residuals, noise, changes / spread), 0.0
        for fraction in _FRACTIONS:
            tried = changes + fraction * step
            tried_residuals = model.residuals(tried)
            if (gain := loss - _loss(tried_residuals, noise, tried / spread)) > 0:
                changes, residuals = tried, tried_residuals
                break
        if not gain > max(_SMALL_GAIN, _ROUGHNESS * loss):
            break
    tangent = LinearModel(changes, residuals, tangent.jacobian, model.noise(residuals))
    tangent, scatter = _averaged(model, tangent, spread, least)
    return Estimate(tangent.origin, _covariance(tangent, spread) + scatter, tangent, steps)


def _averaged(
    model: Model, start: LinearModel, spread: Changes, least: Changes
) -> tuple[LinearModel, Float[np.ndarray, "terms terms"] | float]:
    """Average the proposals from several exact runs. Also gives their covariance, which adds to the uncertainty."""

    def loss_at(tangent: LinearModel, changes: Changes) -> float:
        return _loss(tangent.residuals(changes), start.fixed_noise, changes / spread)

    tangent, proposals = start, []
    for _ in range(_AVERAGED):
        proposals.append(_least_loss(tangent, spread, least))
        if loss_at(tangent, tangent.origin) - loss_at(tangent, proposals[-1]) < _SMALL_GAIN:
            return tangent, 0.0
        mean = np.mean(proposals, axis=0)
        tangent = start._replace(origin=mean, at_origin=model.residuals(mean))
    is_sound = loss_at(tangent, tangent.origin) <= _WORST_AVERAGE * loss_at(start, start.origin)
    return tangent if is_sound else start, np.cov(proposals, rowvar=False)


def _loss(residuals: Rows, noise: Noise, standard_changes: Changes) -> float:
    """The negative log posterior: the pseudo-Huber loss and the prior. The changes are in prior deviations."""
    return (
        _BEND**2 * noise.counted(residuals) @ (1 / _robust_weights(residuals, noise) - 1)
        + standard_changes @ standard_changes / 2
    )


def _robust_weights(residuals: Rows, noise: Noise) -> Rows:
    """The weights under which least squares has the robust loss's gradient."""
    return 1 / np.hypot(1, residuals / (_BEND * noise.scale))


def _least_loss(tangent: LinearModel, spread: Changes, least: Changes) -> Changes:
    """The changes of least loss on a tangent, by iteratively reweighted least squares within the bounds."""
    noise, slopes, changes = tangent.fixed_noise, tangent.jacobian * spread, tangent.origin
    unchanged = tangent.residuals(np.zeros_like(changes))
    has_effect = slopes.any(axis=0)
    for _ in range(_REWEIGHTINGS):
        residuals = tangent.residuals(changes)
        weighted = slopes.T * (noise.counted(residuals) * _robust_weights(residuals, noise) / noise.scale**2)
        # The normal equations' factor is the same problem with one row for each term.
        factor = np.linalg.cholesky(weighted @ slopes + np.eye(len(spread)))
        target = np.linalg.solve(factor, -weighted @ unchanged)
        step = spread * lsq_linear(factor.T, target, (least / spread, np.inf), method="bvls").x - changes
        # A full step may run into bounds of which the linear system knew nothing.
        tried = (changes + fraction * step for fraction in _FRACTIONS)
        changes = min(tried, key=lambda each: _loss(tangent.residuals(each), noise, each / spread))
        if np.abs(step / spread).max() < _SMALL_STEP:
            break
    return changes * has_effect


def _covariance(tangent: LinearModel, spread: Changes) -> Float[np.ndarray, "terms terms"]:
    """The posterior's covariance. Where the fit is worse than the noise explains, the noise is taken as larger."""
    noise, slopes = tangent.fixed_noise, tangent.jacobian * spread
    counted = noise.counted(tangent.at_origin)
    weight = counted * _robust_weights(tangent.at_origin, noise) / noise.scale**2
    misfit = max(1.0, weight @ tangent.at_origin**2 / max(counted.sum(), 1.0))
    return np.linalg.inv((slopes.T * weight) @ slopes / misfit + np.eye(len(spread))) * np.outer(spread, spread)
