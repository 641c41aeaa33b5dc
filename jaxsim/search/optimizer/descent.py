"""Following gradients from one simulated design, on many lanes at once."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from jaxsim.search.optimizer.goal import Column, Goal, Metric
from jaxsim.search.optimizer.ledger import Ledger, Simulated, measured
from jaxsim.search.optimizer.space import Point, Points

Lanes = Float[np.ndarray, "lanes axes"]
# By metric, and empty if nothing there can be built. The slopes are in the variables' own units.
Linearized = tuple[dict[str, Float[np.ndarray, " lanes"]], dict[str, Float[np.ndarray, "lanes axes"]]]

_FIRST_REACH, _LONGEST_REACH, _LEAST_REACH = 0.12, 0.3, 0.004  # As shares of a variable's range.
_GAIN = 4.0  # A variable moves its whole reach once its gain and its price differ by a quarter of their sum.
_MARGIN = 1e-3  # Inside each limit, which rounding would otherwise cross half the time.
_NUDGE = 1e-5


class Relaxation(Protocol):
    """The metrics near a simulated design, as a differentiable function of some of its variables."""

    lanes: int
    steps: int
    is_cheap: bool  # Whether a whole descent costs about as little as one simulation.
    varied: list[int]  # The axes on which lanes may differ,
    followed: list[int]  # those of them that have slopes,
    covered: list[int]  # and those that one descent settles, wherever on them it starts.

    def around(self, start: int) -> Callable[[Points], Linearized]: ...


class Found(NamedTuple):
    point: Point
    metrics: Simulated  # As the relaxation has them.


def descend(ledger: Ledger, goal: Goal, start: int, relaxation: Relaxation, rng: np.random.Generator) -> Found:
    """The best point that any lane visits. The first lane starts at the design, and the others at variations of it.

    Each step solves the problem as the Jacobian has it, within a reach that halves whenever a variable turns back.
    """
    space, followed, parent = ledger.space, relaxation.followed, ledger.simulated(start)
    axes = [space.axes[place] for place in followed]
    points = np.tile(ledger.points[start], (relaxation.lanes, 1))
    if relaxation.lanes > 1:
        points[1:, relaxation.varied] = space.only(relaxation.varied).mutated(points[1:, relaxation.varied], rng)
    position = np.array([axis.positions[points[:, place]] for axis, place in zip(axes, followed, strict=True)])
    position = position.T.reshape(len(points), len(axes))
    reach, move = np.full(position.shape, _FIRST_REACH), np.zeros(position.shape)
    linearized, visits = relaxation.around(start), []
    for _ in range(relaxation.steps if followed else 1):
        values, slopes = linearized(points)
        if not values:
            break
        ledger.gradients += 1
        values |= {axis.name: axis.numbers[points[:, n]] for n, axis in enumerate(space.axes) if axis.is_ordered}
        slopes |= {axis.name: np.eye(len(axes))[n] for n, axis in enumerate(axes)}
        visits.append((points.copy(), values))
        if not followed or reach.max() < _LEAST_REACH:
            break
        per_position = np.array([axis.slopes(values[axis.name]) for axis in axes]).T
        scores = goal.scores(_columns(parent, _nudged(values, slopes, _NUDGE * per_position)))
        rows = np.column_stack([scores.loss, scores.excess]).reshape(1 + len(axes), len(points), -1)
        jacobian = np.nan_to_num((rows[1:] - rows[0]) / _NUDGE).transpose(2, 1, 0)
        earlier, move = move, _step(jacobian, np.nan_to_num(rows[0, :, 1:].T) + _MARGIN, position, reach)
        reach = np.minimum(reach * np.where(move * earlier > 0, 1.2, 0.5 if earlier.any() else 1), _LONGEST_REACH)
        position += move
        for place, axis, along in zip(followed, axes, position.T, strict=True):
            points[:, place] = axis.nearest(along)

    if not visits:
        return Found(ledger.points[start], parent)
    values = {name: np.concatenate([each[name] for _, each in visits]) for name in visits[0][1]}
    best = goal.scores(_columns(parent, values)).order[0]
    point = tuple(np.vstack([points for points, _ in visits])[best].tolist())
    return Found(point, Simulated(parent | {name: each[best] for name, each in values.items()}, parent.run))


def _nudged(values: dict[str, np.ndarray], slopes: dict[str, np.ndarray], nudges: Lanes) -> dict[str, np.ndarray]:
    """The values, and then the values after a nudge along each axis in turn."""
    return {
        name: np.append(value, value + (slopes.get(name, 0.0) * nudges).T).astype(float)
        for name, value in values.items()
    }


def _columns(parent: Simulated, values: dict[str, np.ndarray]) -> Column:
    """A metric that the relaxation lacks keeps the parent's value."""
    count = len(next(iter(values.values())))

    def column(metric: Metric) -> np.ndarray:
        if isinstance(metric, str):
            return values[metric] if metric in values else np.full(count, float(parent[metric]))
        rows = np.array(list(values.values())).T.tolist()
        changed = (Simulated(parent | dict(zip(values, row, strict=True)), parent.run) for row in rows)
        return np.array([measured(metric, each) for each in changed])

    return column


def _step(
    jacobian: Float[np.ndarray, "scores lanes axes"],
    excess: Float[np.ndarray, "limits lanes"],
    position: Lanes,
    reach: Lanes,
) -> Lanes:
    """Each limit gets the least price at which the step keeps it, and each variable moves by its net gain."""
    low, high = np.maximum(-reach, -position), np.minimum(reach, 1 - position)
    prices = np.zeros((len(jacobian), len(position), 1))
    prices[0] = 1

    def move_at(net: Lanes, gross: Lanes) -> Lanes:
        return np.minimum(np.maximum(-_GAIN * reach * net / gross, low), high)

    sizes = np.abs(jacobian) + 1e-12
    for limit in list(range(1, len(jacobian))) * min(len(excess), 2):
        prices[limit] = 0
        net, gross = (prices * jacobian).sum(axis=0), (prices * sizes).sum(axis=0)
        log_price = np.zeros((len(position), 1))
        for halving in range(14):
            price = np.exp(log_price)
            change = jacobian[limit] * move_at(net + price * jacobian[limit], gross + price * sizes[limit])
            is_broken = excess[limit - 1, :, None] + change.sum(axis=1, keepdims=True) > 0
            log_price += np.where(is_broken, 1, -1) * math.ldexp(6, -halving)
        prices[limit] = np.exp(log_price)
    return move_at((prices * jacobian).sum(axis=0), (prices * sizes).sum(axis=0))
