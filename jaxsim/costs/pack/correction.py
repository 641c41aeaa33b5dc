"""The learned part of an operator's cost: a small network from its shape to the weights of its work."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxsim.costs.monotone import Basis, join
from jaxsim.costs.pack.shape import Shape

Layers = tuple[Float[Any, "_inputs _outputs"], ...]  # Each matrix has its bias in the last row.

_LOG_BOUND = 8  # Keeps every time finite, whatever the weights.


class Correction(eqx.Module):
    """It never sees a size, so it cannot spoil monotony. Past the measured shapes it keeps its value at their edge."""

    layers: Layers
    gpu: str = eqx.field(static=True)  # Where it was measured.
    precisions: tuple[str, ...] = eqx.field(static=True)
    feature_ranges: tuple[tuple[float, float], ...] = eqx.field(static=True)
    measured: tuple[tuple[str, float, float], ...] = eqx.field(static=True)  # Each dimension's and size's range.

    def inputs(self, shape: Shape, precision: str) -> Basis:
        """The features, from -1 to 1, and a flag for each precision."""
        low, high = np.transpose(self.feature_ranges)
        scaled = (2 * shape.features().clip(low, high) - low - high) / np.where(high > low, high - low, 1)
        return join(scaled, np.array([float(each == precision) for each in self.precisions]))

    def __call__(self, shape: Shape, precision: str) -> Float[Any, "*rows corrections"]:
        return network(self.layers, self.inputs(shape, precision))

    def outside(self, values: dict[str, Any]) -> list[str]:
        """A phrase for each of the named values that lies outside what was measured."""
        return [
            f"{name} {np.max(values[name]):,.10g} (measured: {low:,.10g}"
            + (f" to {high:,.10g})" if high > low else ")")
            for name, low, high in self.measured
            if name in values and np.any((values[name] < low) | (values[name] > high))
        ]


def network(layers: Layers, inputs: Float[Any, "*rows inputs"]) -> Float[Any, "*rows corrections"]:
    hidden = inputs
    for layer in layers[:-1]:
        hidden = hidden @ layer[:-1] + layer[-1]
        hidden = hidden * (1 + hidden / (1 + hidden * hidden) ** 0.5) / 2  # Shaped like SiLU.
    outputs = hidden @ layers[-1][:-1] + layers[-1][-1]
    return outputs / (1 + (outputs / _LOG_BOUND) ** 2) ** 0.5
