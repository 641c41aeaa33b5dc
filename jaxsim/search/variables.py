"""The values that a setting of a study may take."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

_ROUNDING = 1e-9  # So that 0.1 to 0.7 by 0.1 reaches 0.7.


@dataclass(frozen=True)
class Choices:
    """Numbers, text or booleans."""

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        return np.array(self.values, object if isinstance(self.values[0], str) else None)[index]

    def quantiles(self, shares: Float[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        return self.at((shares * self.count).astype(int))


@dataclass(frozen=True)
class Range:
    """From `min` to `max`, both included. With a `step`, only `min` plus its multiples.

    A grid takes `points` values, evenly spaced or, with `log`, in even ratios. `Study` sets `integer` for a setting
    that is a whole number.
    """

    min: Any
    max: Any
    log: bool = False
    points: int | None = None
    step: Any = None
    integer: bool = False

    @property
    def count(self) -> int | None:
        """Of the values on a grid. None if the range does not say."""
        if self.points is None:
            return self._members
        return len(self._spaced()) if self._members else self.points

    def at(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """The grid's values."""
        return self._member(index) if self.points is None else self._spaced()[index]

    def quantiles(self, shares: Float[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """Values that are uniform, or log-uniform, for uniform `shares` in [0, 1)."""
        if not self._members:
            return np.clip(self._between(shares, self.max), self.min, self.max)
        index = (self._between(shares, self.min + self._members * self._step) - self.min) / self._step
        return self._member(np.clip(index.astype(int), 0, self._members - 1))

    @property
    def _step(self) -> Any:
        return self.step or int(self.integer)

    @property
    def _members(self) -> int | None:
        return math.floor((self.max - self.min) / self._step + _ROUNDING) + 1 if self._step else None

    def _member(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        values = self.min + index * self._step
        return values if self.integer else self._tidy(values)

    def _between(self, shares: Float[np.ndarray, " n"], end: float) -> Float[np.ndarray, " n"]:
        return self.min * (end / self.min) ** shares if self.log else self.min + (end - self.min) * shares

    def _spaced(self) -> Shaped[np.ndarray, " count"]:
        values = self._between(np.linspace(0, 1, self.points or 0), self.max)
        if not self._members:
            return self._tidy(values)
        index = np.rint((values - self.min) / self._step).astype(int)
        return self._member(np.unique(np.minimum(index, self._members - 1)))

    def _tidy(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """To 12 digits, so that a table has 0.3 and not 0.30000000000000004."""
        digits = 11 - np.floor(np.log10(np.where(values == 0, 1, np.abs(values))))
        up, down = 10.0 ** np.clip(digits, 0, 22), 10.0 ** np.maximum(-digits, 0)
        return np.clip(np.rint(values * up / down) * down / up, self.min, self.max)


Variable = Choices | Range
