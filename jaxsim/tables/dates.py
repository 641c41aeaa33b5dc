"""Parsing a column of dates as seconds. Arrow reads ISO 8601, and dateutil any other spelling."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from jaxsim.tables.cells import Cells, as_numpy, first_row, is_text

_EXAMPLE = "write it like 2023-11-16 18:15:46.68"
_SHORTEST_WITH_SECONDS = len("2023-11-16 18:15:46")
_DATE_AND_TIME = (
    r"^\s*(?P<date_and_hour>\S.*?[\sT_]\d\d?):(?P<minutes>[0-5]\d):(?P<seconds>(?:[0-5]\d|60)(?:[.,]\d+)?)"
    r"(?P<suffix>(?:[\sa-zA-Z+-].*)?)$"
)
_DOTTED = re.compile(r"\d\d?\.\d\d?\.\d{4}")  # No country writes these with the month first.
_LEADING_NUMBER = re.compile(r"(\d+)[-/. ]+\d")


def holds_dates(cells: Cells, name: str) -> bool:
    """Whether the column with this plain name starts with a date, or with a duration that carries its unit."""
    if pa.types.is_temporal(cells.columns[name][0].type):
        return True
    return re.search(r"\d[:/]\d|\d-\d+-", cells.cell(name, 0)) is not None


def since_earliest_s(cells: Cells, name: str) -> Float[np.ndarray, " rows"]:
    """Parse the column with this plain name as dates, and give the seconds from the earliest to each."""
    chunks = cells.columns[name]
    if all(map(_has_seconds, chunks)):
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
            with suppress(pa.ArrowException):
                time_ns = np.concatenate([as_numpy(chunk.cast(kind).cast(pa.int64())) for chunk in chunks])
                # Unsigned, since dates that are centuries apart differ by more than 2**63 ns.
                return (time_ns - time_ns.min()).view(np.uint64) / 1e9
    if not all(is_text(each) or each.null_count == len(each) or pa.types.is_timestamp(each.type) for each in chunks):
        row = max(first_row(pa.chunked_array([chunk.is_null() for chunk in chunks])), 0)
        raise cells.refusal(name, row, f"give every row a date and a time, and {_EXAMPLE}")
    return _any_spelling_s(cells, name)


def _has_seconds(chunk: pa.Array) -> bool:
    """Whether every cell has seconds. A spreadsheet drops them, and then a minute's requests would come at once."""
    if chunk.null_count:
        return False
    if is_text(chunk):
        return pc.min(pc.binary_length(chunk)).as_py() >= _SHORTEST_WITH_SECONDS
    return pa.types.is_timestamp(chunk.type) or pa.types.is_duration(chunk.type)


def _any_spelling_s(cells: Cells, name: str) -> Float[np.ndarray, " rows"]:
    """Seconds from the earliest. Day and month may come in any order, if every order that fits gives the same gaps."""
    # Only each distinct hour goes through dateutil, which is slow and keeps only six decimals.
    hours, past_hour_s = _split_at_hour(cells, name)
    hour_of_row, texts = as_numpy(hours.indices), hours.dictionary.to_pylist()
    by_order_s = np.array([[_epoch_s(text, first) for text in texts] for first in ("year", "month", "day")])
    is_unread = np.isnan(by_order_s)
    order_fits = ~is_unread.any(axis=1)
    if not order_fits.any():
        last_to_fail = is_unread.argmax(axis=1).max()
        row = int((hour_of_row == last_to_fail).argmax())
        raise cells.refusal(name, row, f"that is not valid, or not in the order of the dates above it, so {_EXAMPLE}")
    by_order_s = by_order_s[order_fits]
    is_ambiguous = np.ptp(by_order_s - by_order_s[:, :1], axis=0) > 0
    if is_ambiguous.any():
        row = int(is_ambiguous[hour_of_row].argmax())
        raise cells.refusal(name, row, f"the order of its day and month is ambiguous, so {_EXAMPLE}")
    time_s = (by_order_s[0] - by_order_s[0].min())[hour_of_row] + past_hour_s
    return np.round(time_s - time_s.min(), 9)


def _split_at_hour(cells: Cells, name: str) -> tuple[pa.DictionaryArray, Float[np.ndarray, " rows"]]:
    """Each date as the text of its whole hour, and the seconds past that hour."""
    hours, past_hour_s, start = [], [], 0
    for chunk in cells.columns[name]:  # A whole column's parts would double the memory.
        parts = pc.extract_regex(chunk.cast(pa.string()), _DATE_AND_TIME)
        if parts.null_count:
            row = start + first_row(parts.is_null())
            raise cells.refusal(name, row, f"give a date and a time with seconds, and {_EXAMPLE}")
        date_and_hour, minutes, seconds, suffix = parts.flatten()
        hours.append(pc.binary_join_element_wise(date_and_hour, suffix, ":00"))
        seconds = pc.replace_substring(seconds, ",", ".")
        past_hour_s.append(60 * as_numpy(minutes.cast(pa.float64())) + as_numpy(seconds.cast(pa.float64())))
        start += len(chunk)
    return pa.chunked_array(hours).dictionary_encode().combine_chunks(), np.concatenate(past_hour_s)


def _epoch_s(text: str, first: str) -> float:
    """The Unix time if the date starts with its "year", "month" or "day", as `first` says; NaN if it cannot."""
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
    if leading and int(leading[1]) % 100 != getattr(date, first) % 100:
        return np.nan
    return epoch_s


def _offset_s(zone: str | None, offset_s: int | None) -> int:
    """A time zone's offset from UTC. A date without a zone is in UTC, whatever the machine's zone is."""
    if zone and offset_s is None:
        raise ValueError(f"{zone} names different zones in different countries.")
    return offset_s or 0
