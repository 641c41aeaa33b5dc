"""The values that a setting of a study may take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxsim.errors import InputError

MAX_POINTS = 1_000_000  # Of one range.
_DIGITS = 12  # That a value on a grid is rounded to.
_EXACT_POWER = 22  # The highest power of ten that a float holds exactly.
_ROUNDING = 1e-9  # So that 0.1 to 0.7 by 0.1 reaches 0.7.


@dataclass(frozen=True)
class Choices:
    """A variable that takes one of a list of values.

    Attributes:
        values: Numbers, text or booleans.
    """

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        """How many values there are."""
        return len(self.values)

    def at(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """The values at these positions."""
        return np.array(self.values, object if isinstance(self.values[0], str) else None)[index]

    def quantiles(self, shares: Float[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """Values that are equally likely, for uniform `shares` in [0, 1)."""
        return self.at((shares * self.count).astype(int))


@dataclass(frozen=True)
class Range:
    """A variable that takes any value from `min` to `max`, both included.

    Attributes:
        min: The lowest value, in the setting's unit. A bandwidth, latency or size may be text with its unit.
        max: The highest value.
        log: Whether points and samples are spread in even ratios, and not evenly. Off by default.
        points: How many values a grid takes. Samples ignore it. By default, every value that `step` allows.
        step: Allow only `min` plus multiples of this. By default, any value of the setting's type.
        integer: Whether the setting is a whole number. `Study` sets it.
    """

    min: Any
    max: Any
    log: bool = False
    points: int | None = None
    step: Any = None
    integer: bool = False

    @property
    def count(self) -> int | None:
        """How many values a grid takes. None if the range does not say."""
        if self.points is None:
            return self._members
        return len(self._spaced()) if self._members else self.points

    def at(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """The grid's values at these positions."""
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
        """How many values the range holds, or None if it is continuous."""
        return math.floor((self.max - self.min) / self._step + _ROUNDING) + 1 if self._step else None

    def _member(self, index: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        values = self.min + index * self._step
        return values if self.integer else self._tidy(values)

    def _between(self, shares: Float[np.ndarray, " n"], end: int | float) -> Float[np.ndarray, " n"]:
        return self.min * (end / self.min) ** shares if self.log else self.min + (end - self.min) * shares

    def _spaced(self) -> Shaped[np.ndarray, " count"]:
        """The grid of `points`, each moved to the nearest value that the range holds."""
        values = self._between(np.linspace(0, 1, self.points or 0), self.max)
        if not self._members:
            return self._tidy(values)
        index = np.rint((values - self.min) / self._step).astype(int)
        return self._member(np.unique(np.minimum(index, self._members - 1)))

    def _tidy(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Round them, so that a table has 0.3 and not 0.30000000000000004."""
        digits = _DIGITS - 1 - np.floor(np.log10(np.where(values == 0, 1, np.abs(values))))
        up, down = 10.0 ** np.clip(digits, 0, _EXACT_POWER), 10.0 ** np.maximum(-digits, 0)
        return np.clip(np.rint(values * up / down) * down / up, self.min, self.max)


Variable = Choices | Range


class _RangeTable(msgspec.Struct, forbid_unknown_fields=True):
    """A range as a study writes it. The ends and the step have their setting's type."""

    min: Any
    max: Any
    log: bool = False
    points: Annotated[int, msgspec.Meta(ge=2, le=MAX_POINTS)] | None = None
    step: Any = None


RANGE_KEYS = _RangeTable.__struct_fields__
_FIELD_RULES = {"log": "true or false", "points": f"a whole number from 2 to {MAX_POINTS:,}"}


def checked_range(key: str, kind: type, table: Mapping[Any, Any], checked: Callable[[Any], Any]) -> Range:
    """Make a `Range` from a study's table.

    Args:
        key: The setting, for an error.
        kind: Its type.
        table: `min` and `max`, and any of `log`, `points` and `step`.
        checked: Checks one value of the setting, and converts it to that type.
    """
    if kind not in (int, float):
        raise InputError(f"{key} is not a number, so it has no range. Give a list of choices.")
    try:
        given = msgspec.convert(table, _RangeTable)
    except msgspec.ValidationError as error:
        for field, rule in _FIELD_RULES.items():
            if str(error).endswith(f"`$.{field}`"):  # How msgspec says where a value is wrong.
                raise InputError(f"In the range of {key}, {field} must be {rule}.") from None
        raise InputError(
            f"The range of {key} has {', '.join(map(str, table)) or 'no keys'}. "
            "It needs min and max, and may have log, points and step."
        ) from None
    low, high, step = checked(given.min), checked(given.max), None if given.step is None else checked(given.step)
    if not -math.inf < low < high < math.inf:
        raise InputError(f"In the range of {key}, min must be below max, and both finite.")
    if given.log and low <= 0:
        raise InputError(f"In the range of {key}, with log, min must be above 0.")
    if step is not None and not (high - low) / 2**53 < step <= high - low:
        raise InputError(f"In the range of {key}, step must be above 0, and at most max - min.")
    return Range(low, high, given.log, given.points, step, integer=kind is int)
