"""A column as numbers, with a point or a comma before the decimals and with or without marks between thousands."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from jaxsim.tables.cells import Cells, as_numpy, is_text

_OTHER = {".": ",", ",": "."}
_THOUSANDS = {mark: f"[{other} '\N{RIGHT SINGLE QUOTATION MARK}]" for mark, other in _OTHER.items()}
_GROUPED = {mark: rf"[1-9]\d?\d?(?:{_THOUSANDS[mark]}\d\d\d)+(?:[{mark}]\d*)?" for mark in _OTHER}
_NUMBER = {mark: rf"^[-+]?(?:{_GROUPED[mark]}|(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][-+]?\d+)?)$" for mark in _OTHER}
_EITHER = r"^[-+]?[1-9]\d?\d?[.,]\d\d\d$"  # Thousands in one country, and decimals in another.
_UNGROUPED = r"^[1-9]\d\d\d+$"
_FRACTION = r"[.,]\d*[1-9]"


def numbers(cells: Cells, name: str, *, counts: bool = False) -> Float[np.ndarray, " rows"]:
    """NaN for a cell that is empty or not a number. In a column of `counts`, a point is never assumed to be decimal."""
    parts = cells.columns[name]
    try:
        values = [_cast(part) for part in parts]
        texts = list(filter(is_text, parts))
        if not any(_any(pc.match_substring(part, ".")) for part in texts) or _shows(".", texts):
            return np.concatenate([np.zeros(0), *values])
    except pa.ArrowInvalid:
        pass
    parts = [_tidy(part) if is_text(part) else part for part in parts]
    mark = _decimal_mark(cells, name, parts, counts)
    return np.concatenate([_spelled(part, mark) if is_text(part) else _cast(part) for part in parts])


def _cast(part: pa.Array) -> Float[np.ndarray, " rows"]:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    if is_text(part) or any(is_kind(part.type) for is_kind in kinds):
        return as_numpy(part.cast(pa.float64(), safe=False))
    return np.full(len(part), np.nan)


def _tidy(part: pa.Array) -> pa.Array:
    if not pc.all(pc.string_is_ascii(part)).as_py():
        part = pc.replace_substring(pc.utf8_normalize(part, "NFKC"), "\N{MINUS SIGN}", "-")
    return pc.ascii_trim_whitespace(part)


def _spelled(part: pa.Array, mark: str) -> Float[np.ndarray, " rows"]:
    """With `mark` before the decimals wherever that is possible."""
    values = np.full(len(part), np.nan)
    for each in (mark, _OTHER[mark]):
        fits = pc.match_substring_regex(part, _NUMBER[each]).fill_null(False)
        digits = pc.replace_substring(pc.replace_substring_regex(part.filter(fits), _THOUSANDS[each], ""), ",", ".")
        values[fits.to_numpy(zero_copy_only=False)] = _cast(digits)
        part = pc.if_else(fits, None, part)
    return values


def _decimal_mark(cells: Cells, name: str, parts: list[pa.Array], counts: bool) -> str:
    """What the column's other numbers show, or else the table's."""
    texts = list(filter(is_text, parts))
    first, doubtful = 0, []
    for part in parts:
        if is_text(part):
            doubtful += (first + as_numpy(pc.indices_nonzero(pc.match_substring_regex(part, _EITHER))[:1])).tolist()
        first += len(part)
    if not doubtful:
        return "." if cells.points_are_decimal else ","
    everywhere = [part for column in cells.columns.values() for part in column if is_text(part)]
    for evidence in (texts, everywhere):
        if len(shown := [mark for mark in _OTHER if _shows(mark, evidence)]) == 1:
            return shown[0]
    mark = "." if "." in cells.cell(name, doubtful[0]) else ","
    if cells.points_are_decimal and not (counts and mark == "."):
        return "."
    if not counts and _matches(_UNGROUPED, everywhere) and not _matches(r"^\d+$", texts):
        return mark  # This table writes thousands without a mark, and this column all its numbers with one.
    if counts and not cells.points_are_decimal and not _matches(_UNGROUPED, texts) and _matches(_FRACTION, texts):
        return _OTHER[mark]
    remedy = "that mark may be a thousands separator or a decimal one, so write plain digits, or a fourth decimal"
    raise cells.refusal(name, doubtful[0], remedy)


def _shows(mark: str, parts: Iterable[pa.Array]) -> bool:
    """Whether some cell is a number only if `mark` stands before the decimals."""
    # The first rows nearly always settle it.
    pieces = (piece for part in parts for piece in (part[:100], part[100:]))
    return any(
        _any(pc.and_not(*(pc.match_substring_regex(piece, _NUMBER[each]) for each in (mark, _OTHER[mark]))))
        for piece in pieces
    )


def _matches(pattern: str, parts: Iterable[pa.Array]) -> bool:
    return any(_any(pc.match_substring_regex(part, pattern)) for part in parts)


def _any(flags: pa.Array) -> bool:
    return bool(pc.any(flags).as_py())
