"""The limits of a workload, and the checks of numbers against them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxsim.errors import InputError

MAX_REQUESTS = 50_000_000
MAX_TOKENS = 2**24
MAX_ARRIVAL_S = 10**9  # Up to here, float64 resolves 0.12 microseconds.

# Says where the request with this index came from, to open an error message.
NameRow = Callable[[int], str]


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. It is refused, under its `name`, unless it is whole and from `least` to `most`."""
    if not (least <= value <= most and value == int(value)):
        raise InputError(f"{name} is {value}; give a whole number from {least} to {most:,}.")
    return int(value)


def checked_arrivals_s(values: ArrayLike, name_row: NameRow) -> Float[np.ndarray, " requests"]:
    """Arrival times as float64. The first that is negative, too late or NaN is refused."""
    arrival_s = _column("arrival times", values)
    bad = np.flatnonzero(~((arrival_s >= 0) & (arrival_s <= MAX_ARRIVAL_S)))
    if bad.size:
        raise InputError(
            f"{name_row(int(bad[0]))}: the arrival time is {arrival_s[bad[0]]:.15g} s; "
            f"count it from the start of the trace, up to {MAX_ARRIVAL_S:,} s."
        )
    return arrival_s


def checked_tokens(name: str, values: ArrayLike, name_row: NameRow) -> Int[np.ndarray, " requests"]:
    """Token counts as int32. The first that is negative, too large or not whole is refused, under this `name`."""
    tokens = _column(f"{name}s", values)
    bad = np.flatnonzero(~((tokens >= 0) & (tokens <= MAX_TOKENS) & (tokens == np.floor(tokens))))
    if bad.size:
        raise InputError(
            f"{name_row(int(bad[0]))}: the {name} is {tokens[bad[0]]:.15g}; "
            f"give a whole number of tokens from 0 to {MAX_TOKENS:,}."
        )
    return tokens.astype(np.int32)


def _column(name: str, values: ArrayLike) -> Float[np.ndarray, " requests"]:
    column = np.asarray(values)
    # Dates and durations would convert silently, to whatever unit they are stored in.
    if column.ndim != 1 or column.dtype.kind not in "iuf":
        raise InputError(f"The {name} are {column.dtype} of shape {column.shape}; give one plain number per request.")
    whole_number("The number of requests", len(column), 1, MAX_REQUESTS)
    return column.astype(np.float64)
