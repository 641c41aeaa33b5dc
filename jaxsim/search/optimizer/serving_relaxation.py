"""A serving design's metrics as a differentiable function of its rate, links, speeds and prices."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsim.errors import InputError
from jaxsim.search.optimizer.descent import Linearized
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.optimizer.space import Points

_NUDGE = 1e-6  # Of a variable's range.
_SIZES_THE_CACHE = ("memory", "gpu_memory_utilization")  # They act through a whole number of blocks.


class ServingRelaxation:
    """The engine is differentiated in its tables and arrival times, so every model, GPU and variable shares a program.

    Those are smooth in the variables, and each variable's direction in them is a difference of two builds.
    """

    lanes, steps, is_cheap = 1, 5, False

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        fine = {place: axis for place, axis in enumerate(ledger.space.axes) if axis.is_fine}
        self.covered = list(fine)
        self.varied = self.followed = [
            place
            for place, axis in fine.items()
            if isinstance(axis.levels[0], float) and not axis.name.endswith(_SIZES_THE_CACHE)
        ]

    def around(self, start: int) -> Callable[[Points], Linearized]:
        return self._at

    def _at(self, points: Points) -> Linearized:
        space, call = self._ledger.space, self._ledger.evaluator.call
        design, directions = space.design(points[0]), []
        try:
            function, arguments = call(design)
            numbers, others = eqx.partition(arguments, eqx.is_inexact_array_like)
            for axis in (space.axes[place] for place in self.followed):
                step = _NUDGE * float(axis.slopes(np.array(design[axis.name])))
                nudged = eqx.filter(call(design | {axis.name: design[axis.name] + step})[1], eqx.is_inexact_array_like)
                directions.append(jax.tree.map(lambda new, old, step=step: (new - old) / step, nudged, numbers))
        except InputError:  # The descent has left what can be built.
            return {}, {}
        tangents = jax.tree.map(lambda *each: np.array(each), *directions)
        values, slopes = jax.device_get(_linearized(function, numbers, others, tangents))
        names = [name for name, value in values.items() if value.dtype == float]
        return {name: values[name][None] for name in names}, {name: slopes[name][None] for name in names}


@functools.partial(jax.jit, static_argnums=0)
def _linearized(function: Callable[..., Any], numbers: Any, others: Any, tangents: Any) -> Any:
    def metrics(numbers: Any) -> Any:
        return eqx.filter(function(*eqx.combine(numbers, others)), eqx.is_inexact_array)

    values, slopes = jax.vmap(lambda tangent: jax.jvp(metrics, (numbers,), (tangent,)), out_axes=(None, 0))(tangents)
    return {name: value for name, value in values.items() if value is not None}, slopes
