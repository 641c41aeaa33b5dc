"""Bayesian optimisation: Gaussian processes of the scores choose the designs that are expected to improve the most."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.special import erfcx, log_ndtr, ndtr

from jaxsim.search.optimizer.goal import Goal, Scores
from jaxsim.search.optimizer.space import Point, Points
from jaxsim.search.optimizer.trials import Trials

Features = Float[np.ndarray, "n features"]
Values = Float[np.ndarray, " n"]


class _Prior(NamedTuple):
    """A log-normal prior, and the bounds of its parameter."""

    median: float
    spread: float
    least: float
    most: float


_LENGTH_PRIOR = _Prior(median=1.0, spread=1.0, least=0.08, most=50.0)  # Of each feature's length scale.
_VARIANCE_PRIORS = {
    "smooth": _Prior(median=0.5, spread=2.5, least=1e-6, most=100.0),
    "linear": _Prior(median=1.0, spread=1.5, least=1e-3, most=100.0),
    "noise": _Prior(median=1e-4, spread=3.0, least=1e-7, most=0.3),
}
_MOST_ROWS, _MOST_TUNED_ROWS = 256, 96  # That a process is fitted to, and that its parameters are tuned on.
_RETUNE_GROWTH = 1.25

_LEAST_VALID = 3  # With fewer valid trials, samples are random.
_SCORED_WHOLE = 1500  # In a space this small, every design is a candidate.
_RANDOM, _MUTANTS, _REFINEMENTS = 150, 300, 2  # The candidates in a larger one.
_PARENT_ODDS = 0.25  # That a mutant's parent is the best design, or else the next best, and so on.
_WORTHWHILE = 0.004  # Chasing smaller gains would keep the search from looking elsewhere.
_MOST_LOSS = 3.0  # How much worse than the best a design is stops mattering here.


class GaussianProcess:
    """A model of one score: a power law, plus a smooth departure from it, plus noise for the simulation's sawtooth.

    It keeps its parameters from fit to fit, and tunes them again as the data grow.
    """

    def __init__(self, features: int) -> None:
        median, spread, least, most = np.array([*[_LENGTH_PRIOR] * features, *_VARIANCE_PRIORS.values()]).T
        self._prior_mean, self._prior_spread, self._bounds = np.log(median), spread, np.log([least, most]).T
        self._log_parameters, self._tuned_at = self._prior_mean, 0

    def fit(self, x: Features, y: Values, evaluated: int) -> None:
        """Condition on rows of which the most useful come first. `evaluated` counts the trials left out too."""
        self._mean, self._scale = y.mean(), y.std() or 1.0
        self._x, standard = x, (y - self._mean) / self._scale
        if evaluated >= _RETUNE_GROWTH * self._tuned_at:
            rows = np.unique((np.linspace(0, 1, _MOST_TUNED_ROWS) ** 1.3 * (len(x) - 1)).round().astype(int))
            rows = rows if len(x) > _MOST_TUNED_ROWS else np.arange(len(x))
            self._tune(x[rows], standard[rows])
            self._tuned_at = evaluated
        _, _, noise = self._variances
        covariance = self._covariance(x, x) + noise * np.eye(len(x))
        self._whitening = lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]
        self._weights = self._whitening @ standard

    def predict(self, x: Features) -> tuple[Values, Values]:
        """The mean and the standard deviation of what a simulation would give."""
        smooth, linear, noise = self._variances
        explained = self._covariance(x, self._x) @ self._whitening.T
        variance = smooth + linear * (1 + (x * x).sum(axis=1)) - (explained * explained).sum(axis=1)
        return self._mean + self._scale * (explained @ self._weights), self._scale * np.sqrt(variance.clip(0) + noise)

    def correlation(self, x: Features, others: Float[np.ndarray, "others features"]) -> Float[np.ndarray, "n others"]:
        return _matern(_distances(x, others, self._lengths))

    @property
    def _lengths(self) -> np.ndarray:
        return np.exp(self._log_parameters[: -len(_VARIANCE_PRIORS)])

    @property
    def _variances(self) -> np.ndarray:
        return np.exp(self._log_parameters[-len(_VARIANCE_PRIORS) :])

    def _covariance(self, x: Features, others: Float[np.ndarray, "others features"]) -> Float[np.ndarray, "n others"]:
        smooth, linear, _ = self._variances
        return smooth * self.correlation(x, others) + linear * (1 + x @ others.T)

    def _tune(self, x: Features, y: Values) -> None:
        """Move the parameters toward the posterior's mode."""
        products, identity = 1 + x @ x.T, np.eye(len(x))

        def negative_log_posterior(log_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            lengths, (smooth, linear, noise) = np.split(np.exp(log_parameters), [-len(_VARIANCE_PRIORS)])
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


class GpSampler:
    """Samples the designs with the most expected improvement on the best, weighted by their odds of being feasible."""

    def __init__(self, trials: Trials, rng: np.random.Generator) -> None:
        self._trials, self._space, self._rng = trials, trials.space, rng
        self._processes: dict[object, GaussianProcess] = {}

    def sample(self, goal: Goal, count: int) -> list[Point]:
        """About `count` designs that have not been tried."""
        scores, seen = self._trials.scores(goal), np.array(self._trials.points)
        if np.isfinite(scores.violation).sum() < _LEAST_VALID:
            return self._trials.unseen(self._space.latin_hypercube(8 * count + 32, self._rng))[: 4 * count]
        target, limits = self._fitted(goal, scores, seen)
        has_feasible = scores.has_feasible

        def acquisition(points: Points) -> Values:
            x = self._space.features(points)
            total = _log_expected_improvement(*target.predict(x)) if has_feasible else np.zeros(len(x))
            for limit in limits:
                mean, deviation = limit.predict(x)
                total += log_ndtr(-mean / deviation)
            return total

        points, values = self._candidates(acquisition, seen[scores.order])
        return self._diverse_batch(points, values, [target, *limits], count)

    def _fitted(self, goal: Goal, scores: Scores, seen: Points) -> tuple[GaussianProcess, list[GaussianProcess]]:
        """Processes of the loss above the best's, and of each limit's excess. Being invalid is one more limit."""
        order, is_valid = scores.order, np.isfinite(scores.violation)
        x = self._space.features(seen)

        def fitted(key: object, values: Values, rows: np.ndarray) -> GaussianProcess:
            if len(rows) > _MOST_ROWS:  # The best, and the latest of the rest.
                rows = np.append(rows[: _MOST_ROWS // 4], np.sort(rows[_MOST_ROWS // 4 :])[-3 * _MOST_ROWS // 4 :])
            process = self._processes.setdefault(key, GaussianProcess(x.shape[1]))
            process.fit(x[rows], values[rows], len(seen))
            return process

        valid = order[is_valid[order]]
        target = fitted(
            goal.objective, np.minimum(scores.loss - scores.loss[order[0]] + _WORTHWHILE, _MOST_LOSS), valid
        )
        limits = [
            fitted((limit.metric, limit.is_max), np.arcsinh(excess), valid)
            for limit, excess in zip(goal.limits, scores.excess.T, strict=True)
        ]
        if not is_valid.all():
            limits.append(fitted("invalid", 1 - 2.0 * is_valid, order))
        return target, limits

    def _candidates(self, acquisition: Callable[[Points], Values], ranked: np.ndarray) -> tuple[Points, Values]:
        """Untried designs with their acquisition values: random ones, and mutants of the `ranked` trials."""
        space, rng = self._space, self._rng

        def unseen(points: np.ndarray) -> Points:
            return np.array(self._trials.unseen(points), int).reshape(-1, len(space.axes))

        def mutants(parents: np.ndarray) -> Points:
            return space.mutated(parents[np.minimum(rng.geometric(_PARENT_ODDS, _MUTANTS), len(parents)) - 1], rng)

        if space.size <= _SCORED_WHOLE:
            points = unseen(space.all_points())
            return points, acquisition(points)
        points = unseen(np.vstack([space.latin_hypercube(_RANDOM, rng), mutants(ranked)]))
        values = acquisition(points)
        for _ in range(_REFINEMENTS if len(points) else 0):
            more = unseen(mutants(points[np.argsort(-values)]))
            points, values = np.vstack([points, more]), np.append(values, acquisition(more))
        return points, values

    def _diverse_batch(
        self, points: Points, values: Values, processes: list[GaussianProcess], count: int
    ) -> list[Point]:
        """The `count` best candidates. Once one is taken, those that every process finds alike are marked down."""
        taken, x = [], self._space.features(points)
        for _ in range(min(count, len(points))):
            best = int(np.argmax(values))
            taken.append(tuple(points[best].tolist()))
            alike = np.min([process.correlation(x, x[best : best + 1])[:, 0] for process in processes], axis=0)
            values = values + np.log(np.maximum(1 - alike, 1e-300)) / 2
        return taken


def _log_expected_improvement(mean: Values, deviation: Values) -> Float[np.ndarray, " n"]:
    """The log of how far a normal value is expected to fall below 0.

    The scaled error function keeps it finite far into the tail.
    """
    z = np.maximum(-mean / deviation, -1e4)
    near, far = np.maximum(z, -1), np.minimum(z, -1)
    log_density = -(z**2) / 2 - math.log(2 * math.pi) / 2
    body = np.log(near * ndtr(near) + np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi))
    tail = log_density + np.log1p(far * math.sqrt(math.pi / 2) * erfcx(-far / math.sqrt(2)))
    return np.log(deviation) + np.where(z > -1, body, tail)


def _distances(
    x: Features, others: Float[np.ndarray, "others features"], lengths: Float[np.ndarray, " features"]
) -> Float[np.ndarray, "n others"]:
    x, others = x * (math.sqrt(5) / lengths), others * (math.sqrt(5) / lengths)
    squares = (x * x).sum(axis=1)[:, None] + (others * others).sum(axis=1) - 2 * x @ others.T
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _matern(distances: np.ndarray) -> np.ndarray:
    return (1 + distances * (1 + distances / 3)) * np.exp(-distances)
