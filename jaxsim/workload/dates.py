"""Turning a column of dates into seconds, however they are spelled."""

import re
from array import array
from datetime import datetime

import numpy as np
from dateutil import parser  # type: ignore[import-untyped]
from jaxtyping import Float

from jaxsim.errors import InputError
from jaxsim.workload.limits import NameRow

_EXAMPLE = "2023-11-16 18:15:46.68"
_STAMP = re.compile(r"(\S.*?[\sT_]\d\d?):([0-5]\d):((?:[0-5]\d|60)(?:[.,]\d+)?)((?:[\sa-zA-Z+-].*)?)")
_LEADING_NUMBER = re.compile(r"(\d+)[-/. ]+\d")


class Dates:
    """Only each distinct hour goes through the date parser, which is slow and keeps only six decimals."""

    def __init__(self) -> None:
        self._hours: dict[tuple[str, str], int] = {}  # The text around the minutes and seconds, to its number.
        self._hour = array("i")
        self._past_hour_s = array("d")

    def add(self, text: str) -> None:
        stamp = _STAMP.fullmatch(text.strip())
        if not stamp:
            raise InputError(f"{text!r:.60} is not a date and a time with seconds; write it like {_EXAMPLE}.")
        hour, minutes, seconds, suffix = stamp.groups()
        self._hour.append(self._hours.setdefault((hour, suffix), len(self._hours)))
        self._past_hour_s.append(60 * int(minutes) + float(seconds.replace(",", ".")))

    def since_earliest_s(self, name_row: NameRow) -> Float[np.ndarray, " rows"]:
        """Day and month may come in any order, if every order that fits all the dates gives the same answer."""
        texts = [f"{hour}:00{suffix}" for hour, suffix in self._hours]
        readings = np.array([[_epoch_s(text, first) for text in texts] for first in ("year", "month", "day")])

        def refuse(hour: int, problem: str) -> InputError:
            where = name_row(self._hour.index(hour))
            return InputError(f"{where}: the date in {texts[hour]!r:.60} {problem}; write it like {_EXAMPLE}.")

        unread = np.isnan(readings)
        if unread.any(axis=1).all():
            raise refuse(unread.argmax(axis=1).max(), "is not valid, or is not in the order of the dates above it")
        readings = readings[~unread.any(axis=1)]
        disputed = np.ptp(readings - readings[:, :1], axis=0) > 0
        if disputed.any():
            raise refuse(disputed.argmax(), "is ambiguous, since day and month can be read in more than one order")
        time_s = (readings[0] - readings[0].min())[np.asarray(self._hour)] + np.asarray(self._past_hour_s)
        return np.round(time_s - time_s.min(), 9)


def _epoch_s(text: str, first: str) -> float:
    """The time if the date starts with its year, month or day, as `first` says; NaN if it cannot."""
    try:
        date = parser.parse(
            text, default=datetime(2000, 1, 1), yearfirst=first == "year", dayfirst=first == "day", tzinfos=_offset_s
        )
        epoch_s = date.timestamp()
    except (ValueError, OverflowError):
        return np.nan
    # The parser takes the order as a hint only, and would swap it from one date to the next.
    leading = _LEADING_NUMBER.match(text)
    return np.nan if leading and int(leading[1]) % 100 != getattr(date, first) % 100 else epoch_s


def _offset_s(zone: str | None, offset_s: int | None) -> int:
    if zone and offset_s is None:
        raise ValueError(f"{zone} names different zones in different countries.")
    return offset_s or 0
