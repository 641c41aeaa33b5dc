"""A column of dates as seconds, however they are spelled."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from jaxsim.tables.cells import Cells, as_numpy, is_text

_EXAMPLE = "write it like 2023-11-16 18:15:46.68"
_STAMP = (
    r"^\s*(?P<hour>\S.*?[\sT_]\d\d?):(?P<minutes>[0-5]\d):(?P<seconds>(?:[0-5]\d|60)(?:[.,]\d+)?)"
    r"(?P<suffix>(?:[\sa-zA-Z+-].*)?)$"
)
_DOTTED = re.compile(r"\d\d?\.\d\d?\.\d{4}")  # No country writes these with the month first.
_LEADING_NUMBER = re.compile(r"(\d+)[-/. ]+\d")


def holds_dates(cells: Cells, name: str) -> bool:
    """Or durations that carry their unit."""
    return pa.types.is_temporal(cells.columns[name][0].type) or bool(
        re.search(r"\d[:/]\d|\d-\d+-", cells.cell(name, 0))
    )


def since_earliest_s(cells: Cells, name: str) -> Float[np.ndarray, " rows"]:
    parts = cells.columns[name]
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
        with suppress(pa.ArrowException):
            if all(map(_is_to_the_second, parts)):
                time_ns = np.concatenate([as_numpy(part.cast(kind).cast(pa.int64())) for part in parts])
                # Unsigned, since dates that are centuries apart differ by more than 2**63 ns.
                return (time_ns - time_ns.min()).view(np.uint64) / 1e9
    if not all(is_text(part) or part.null_count == len(part) or pa.types.is_timestamp(part.type) for part in parts):
        missing = pa.chunked_array([part.is_null() for part in parts]).to_numpy()
        raise cells.refusal(name, int(missing.argmax()), f"give every row a date and a time, and {_EXAMPLE}")
    return _spelled_s(cells, name)


def _is_to_the_second(part: pa.Array) -> bool:
    """A spreadsheet drops the seconds when it saves a date, and the requests of a minute would come at once."""
    if part.null_count or not is_text(part):
        return not part.null_count and (pa.types.is_timestamp(part.type) or pa.types.is_duration(part.type))
    return pc.min(pc.binary_length(part)).as_py() >= len("2023-11-16 18:15:46")


def _spelled_s(cells: Cells, name: str) -> Float[np.ndarray, " rows"]:
    """Day and month may come in any order, if every order that fits all the dates gives the same answer."""
    hours, past_hour_s, first = [], [], 0
    for part in cells.columns[name]:
        stamps = pc.extract_regex(part.cast(pa.string()), _STAMP)
        if stamps.null_count:
            row = first + pc.index(stamps.is_null(), True).as_py()
            raise cells.refusal(name, row, f"give a date and a time with seconds, and {_EXAMPLE}")
        hour, minutes, seconds, suffix = stamps.flatten()
        hours.append(pc.binary_join_element_wise(hour, suffix, ":00"))
        seconds = pc.replace_substring(seconds, ",", ".")
        past_hour_s.append(60 * as_numpy(minutes.cast(pa.float64())) + as_numpy(seconds.cast(pa.float64())))
        first += len(part)
    # Only each distinct hour goes through the date parser, which is slow and keeps only six decimals.
    encoded = pa.chunked_array(hours).dictionary_encode().combine_chunks()
    hour, texts = as_numpy(encoded.indices), encoded.dictionary.to_pylist()
    readings = np.array([[_epoch_s(text, first) for text in texts] for first in ("year", "month", "day")])
    unread = np.isnan(readings)
    if unread.any(axis=1).all():
        row = int((hour == unread.argmax(axis=1).max()).argmax())
        raise cells.refusal(name, row, f"that is not valid, or not in the order of the dates above it, so {_EXAMPLE}")
    readings = readings[~unread.any(axis=1)]
    disputed = np.ptp(readings - readings[:, :1], axis=0) > 0
    if disputed.any():
        row = int(disputed[hour].argmax())
        raise cells.refusal(name, row, f"the order of its day and month is ambiguous, so {_EXAMPLE}")
    time_s = (readings[0] - readings[0].min())[hour] + np.concatenate(past_hour_s)
    return np.round(time_s - time_s.min(), 9)


def _epoch_s(text: str, first: str) -> float:
    """The time if the date starts with its year, month or day, as `first` says; NaN if it cannot."""
    from dateutil import parser  # type: ignore[import-untyped]

    if first != "day" and _DOTTED.match(text):
        return np.nan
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
