"""The designs of a sweep, in a fixed order. Any slice of them can be made without the others."""

import math

import numpy as np

from jaxsim.errors import InputError
from jaxsim.search.results import Columns
from jaxsim.search.settings import flag
from jaxsim.search.variables import Range, Variable
from jaxsim.workload.limits import whole_number

MAX_DESIGNS = 10_000_000


class Designs:
    """A study's whole grid, with its last variable changing fastest, or random samples.

    Args:
        variables: The study's.
        samples: How many designs to draw, or None for the grid. Samples of a grid are distinct. With a continuous or
            log range, each is drawn independently.
        seed: Of the samples.
    """

    def __init__(self, variables: dict[str, Variable], samples: int | None = None, seed: int = 0) -> None:
        self.variables, self.seed = variables, whole_number("--sample-seed", seed, 0, 2**63 - 1)
        self.sizes = [variable.count or 0 for variable in variables.values()]
        self.count = math.prod(self.sizes)
        self._places: np.ndarray | None = None  # In the grid, of its samples.
        self._is_independent = False
        if samples is None:
            self._check_grid()
            return
        samples = whole_number("--samples", samples, 1, MAX_DESIGNS)
        ranges = [variable for variable in variables.values() if isinstance(variable, Range)]
        if not 0 < self.count < 2**63 or any(each.log or each.points for each in ranges):
            self.count, self._is_independent = samples, True
        elif samples < self.count:
            self._places = np.sort(np.random.default_rng(self.seed).choice(self.count, samples, replace=False))
            self.count = samples

    def between(self, start: int, stop: int) -> Columns:
        """The designs numbered from `start` up to `stop`."""
        if self._is_independent:
            bits = np.random.PCG64(self.seed).advance(start * len(self.variables))  # One step for each number drawn.
            shares = np.random.Generator(bits).random((stop - start, len(self.variables))).T
            return {name: each.quantiles(row) for (name, each), row in zip(self.variables.items(), shares, strict=True)}
        places = np.arange(start, stop) if self._places is None else self._places[start:stop]
        indexes = np.unravel_index(places, self.sizes) if self.sizes else ()
        return {name: each.at(index) for (name, each), index in zip(self.variables.items(), indexes, strict=True)}

    def _check_grid(self) -> None:
        sizes = dict(zip(map(flag, self.variables), self.sizes, strict=True))
        if endless := [name for name, size in sizes.items() if not size]:
            raise InputError(
                f"A grid needs a number of values for {' and '.join(endless)}. Add points = 5 or a step to the range, "
                "or draw random designs with --samples N."
            )
        if self.count > MAX_DESIGNS:
            raise InputError(
                f"The grid has {self.count:,} designs ({' x '.join(f'{size:,} {name}' for name, size in sizes.items())}"
                f"), and a sweep takes up to {MAX_DESIGNS:,}. Give fewer values, or draw some with --samples N."
            )
