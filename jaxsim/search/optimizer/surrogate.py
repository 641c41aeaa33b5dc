"""A Gaussian process over designs: a power law, plus a smooth departure from it, plus the simulation's sawtooth."""

import math

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack
from scipy.optimize import minimize

Features = Float[np.ndarray, "n features"]
Values = Float[np.ndarray, " n"]

# Log-normal priors, as (median, spread, least, most): of each feature's length scale, and of the three variances.
_LENGTH = (1.0, 1.0, 0.08, 50.0)
_VARIANCES = [(0.5, 2.5, 1e-6, 100.0), (1.0, 1.5, 1e-3, 100.0), (1e-4, 3.0, 1e-7, 0.3)]  # Smooth, linear, noise.
_MOST_TUNED_ROWS = 96
_RETUNE_GROWTH = 1.25


class Surrogate:
    """Of one score. It keeps its length scales from fit to fit, and tunes them again as the data grow."""

    def __init__(self, features: int) -> None:
        prior = np.array([_LENGTH] * features + _VARIANCES)
        self._prior_mean, self._prior_spread, self._bounds = np.log(prior[:, 0]), prior[:, 1], np.log(prior[:, 2:])
        self._log_parameters, self._tuned_at = self._prior_mean, 0

    def fit(self, x: Features, y: Values, evaluated: int) -> None:
        """The rows that matter most come first. `evaluated` counts those left out too."""
        self._mean, self._scale = y.mean(), y.std() or 1.0
        self._x, standard = x, (y - self._mean) / self._scale
        if evaluated >= _RETUNE_GROWTH * self._tuned_at:
            rows = np.unique((np.linspace(0, 1, _MOST_TUNED_ROWS) ** 1.3 * (len(x) - 1)).round().astype(int))
            rows = rows if len(x) > _MOST_TUNED_ROWS else np.arange(len(x))
            self._tune(x[rows], standard[rows])
            self._tuned_at = evaluated
        covariance = self._covariance(x, x) + math.exp(self._log_parameters[-1]) * np.eye(len(x))
        self._whitening = lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]
        self._weights = self._whitening @ standard

    def predict(self, x: Features) -> tuple[Values, Values]:
        """The mean and the standard deviation of what a simulation would give."""
        smooth, linear, noise = np.exp(self._log_parameters[-3:])
        explained = self._covariance(x, self._x) @ self._whitening.T
        variance = smooth + linear * (1 + (x * x).sum(axis=1)) - (explained * explained).sum(axis=1)
        return self._mean + self._scale * (explained @ self._weights), self._scale * np.sqrt(variance.clip(0) + noise)

    def correlation(self, x: Features, others: Features) -> Float[np.ndarray, "n others"]:
        return _matern(_distances(x, others, np.exp(self._log_parameters[:-3])))

    def _covariance(self, x: Features, others: Features) -> Float[np.ndarray, "n others"]:
        smooth, linear, _ = np.exp(self._log_parameters[-3:])
        return smooth * self.correlation(x, others) + linear * (1 + x @ others.T)

    def _tune(self, x: Features, y: Values) -> None:
        products, identity = 1 + x @ x.T, np.eye(len(x))

        def negative_log_posterior(log_parameters: Values) -> tuple[float, Values]:
            lengths, (smooth, linear, noise) = np.exp(log_parameters[:-3]), np.exp(log_parameters[-3:])
            distances = _distances(x, x, lengths)
            parts = smooth * _matern(distances), linear * products, noise * identity
            factor = np.linalg.cholesky(sum(parts))
            whitening = lapack.dtrtri(factor, lower=True)[0]
            precision = whitening.T @ whitening
            weights = precision @ y
            by_entry = (precision - np.outer(weights, weights)) / 2
            by_pair = by_entry * (5 / 3 * smooth) * (1 + distances) * np.exp(-distances)
            by_length = 2 * (by_pair.sum(axis=1) @ (x * x) - (x * (by_pair @ x)).sum(axis=0)) / lengths**2
            off_prior = (log_parameters - self._prior_mean) / self._prior_spread
            value = y @ weights / 2 + np.log(factor.diagonal()).sum() + off_prior @ off_prior / 2
            slopes = np.append(by_length, [(by_entry * part).sum() for part in parts])
            return value, slopes + off_prior / self._prior_spread

        settings = {"jac": True, "method": "L-BFGS-B", "options": {"maxfun": 15, "ftol": 1e-3}}
        self._log_parameters = minimize(negative_log_posterior, self._log_parameters, bounds=self._bounds, **settings).x


def _distances(x: Features, others: Features, lengths: Values) -> Float[np.ndarray, "n others"]:
    x, others = x * (math.sqrt(5) / lengths), others * (math.sqrt(5) / lengths)
    squares = (x * x).sum(axis=1)[:, None] + (others * others).sum(axis=1) - 2 * x @ others.T
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _matern(distances: np.ndarray) -> np.ndarray:
    return (1 + distances * (1 + distances / 3)) * np.exp(-distances)
