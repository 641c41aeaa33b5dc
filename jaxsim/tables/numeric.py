"""Parsing a column as numbers, with a decimal point or comma and any thousands separator, or as lists of ids."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int, UInt

from jaxsim.tables.cells import Cells, as_numpy, first_row, is_text

# These four are keyed by the decimal mark.
_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS = {mark: f"[{other} '\N{RIGHT SINGLE QUOTATION MARK}]" for mark, other in _OTHER_MARK.items()}
_GROUPED = {mark: rf"[1-9]\d?\d?(?:{_THOUSANDS[mark]}\d\d\d)+(?:[{mark}]\d*)?" for mark in ".,"}
_NUMBER = {mark: rf"^[-+]?(?:{_GROUPED[mark]}|(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][-+]?\d+)?)$" for mark in ".,"}
_AMBIGUOUS = r"^[-+]?[1-9]\d?\d?[.,]\d\d\d$"  # Thousands in one country, and decimals in another.
_UNGROUPED_THOUSANDS = r"^[1-9]\d\d\d+$"
_FRACTION = r"[.,]\d*[1-9]"
_SAMPLE_ROWS = 100  # So few nearly always show the decimal mark, which spares a search of the whole column.

_BETWEEN_IDS = r"""[\s,;|\[\]()"']+"""
_EXACT_FLOATS_BELOW = 2**53  # From here on, a float may have rounded two different ids to one.


def numbers(cells: Cells, name: str, *, counts: bool = False) -> Float[np.ndarray, " rows"]:
    """Parse a column as numbers.

    Args:
        cells: The table.
        name: The column's plain name.
        counts: Whether it should hold whole numbers, so that the point in "1.234" is never assumed to be decimal.

    Returns:
        The numbers, with NaN for a cell that is empty or not a number.

    Raises:
        InputError: If nothing in the table shows whether a number such as "1.234" has decimals or thousands.
    """
    chunks = cells.columns[name]
    try:
        values = [_cast(chunk) for chunk in chunks]
        text = [chunk for chunk in chunks if is_text(chunk)]
        if not any(_any(pc.match_substring(chunk, ".")) for chunk in text) or _proves_decimal(".", text):
            return np.concatenate([np.zeros(0), *values])
    except pa.ArrowInvalid:
        pass
    chunks = [_normalized(chunk) if is_text(chunk) else chunk for chunk in chunks]
    text = [chunk.cast(pa.string()) if is_text(chunk) else pa.nulls(len(chunk), pa.string()) for chunk in chunks]
    mark = _decimal_mark(cells, name, pa.chunked_array(text), counts)
    return np.concatenate([_parse(chunk, mark) if is_text(chunk) else _cast(chunk) for chunk in chunks])


def id_lists(cells: Cells, name: str) -> tuple[UInt[np.ndarray, " ids"], Int[np.ndarray, " rows"]]:
    """Parse a column that has a list of integers in each cell, stored as a list or as text such as `[1, 2]` or `1|2`.

    Args:
        cells: The table.
        name: The column's plain name.

    Returns:
        All the ids end to end, and how many each row has. They are taken modulo 2**64, which keeps signed and unsigned
        64-bit hashes apart alike.
    """
    all_ids, all_counts, start = [], [], 0
    for chunk in cells.columns[name]:
        try:
            ids, counts = _ids_with_arrow(chunk)
        except (pa.ArrowException, AttributeError):  # The second is from cells that are objects.
            rows = [_ids_of_cell(cells, name, row, cell) for row, cell in enumerate(chunk.to_pylist(), start)]
            ids = np.array([each for row in rows for each in row], np.uint64)
            counts = np.array([len(row) for row in rows], np.int32)
        all_ids.append(ids.astype(np.uint32, copy=False) if ids.max(initial=0) < 2**32 else ids)
        all_counts.append(counts)
        start += len(chunk)
    return np.concatenate(all_ids), np.concatenate(all_counts)


def _cast(chunk: pa.Array) -> Float[np.ndarray, " rows"]:
    """Arrow's own conversion, which raises `ArrowInvalid` for text that is not spelled as in Python."""
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    if is_text(chunk) or any(is_kind(chunk.type) for is_kind in kinds):
        return as_numpy(chunk.cast(pa.float64(), safe=False))
    return np.full(len(chunk), np.nan)


def _normalized(chunk: pa.Array) -> pa.Array:
    """With ASCII in place of full-width digits, no-break spaces and minus signs."""
    if not pc.all(pc.string_is_ascii(chunk)).as_py():
        chunk = pc.replace_substring(pc.utf8_normalize(chunk, "NFKC"), "\N{MINUS SIGN}", "-")
    return pc.ascii_trim_whitespace(chunk)


def _parse(chunk: pa.Array, decimal_mark: str) -> Float[np.ndarray, " rows"]:
    """Each cell with this decimal mark, or with the other if it is a number only then."""
    values = np.full(len(chunk), np.nan)
    for mark in (decimal_mark, _OTHER_MARK[decimal_mark]):
        fits = pc.match_substring_regex(chunk, _NUMBER[mark]).fill_null(False)
        digits = pc.replace_substring_regex(chunk.filter(fits), _THOUSANDS[mark], "")
        values[fits.to_numpy(zero_copy_only=False)] = _cast(pc.replace_substring(digits, ",", "."))
        chunk = pc.if_else(fits, None, chunk)
    return values


def _decimal_mark(cells: Cells, name: str, column: pa.ChunkedArray, counts: bool) -> str:
    """The mark that the column's other numbers show, or else the table's."""
    row = first_row(pc.match_substring_regex(column, _AMBIGUOUS))
    if row < 0:
        return "." if cells.points_are_decimal else ","
    in_column = column.chunks
    in_table = [chunk for chunks in cells.columns.values() for chunk in chunks if is_text(chunk)]
    for evidence in (in_column, in_table):
        proved = [mark for mark in ".," if _proves_decimal(mark, evidence)]
        if len(proved) == 1:
            return proved[0]
    mark = "." if "." in cells.cell(name, row) else ","
    if cells.points_are_decimal:
        if mark == "," or not counts:
            return "."
    elif counts:
        if _matches(_FRACTION, in_column) and not _matches(_UNGROUPED_THOUSANDS, in_column):
            return _OTHER_MARK[mark]  # As decimals, the counts would not be whole.
    elif _matches(_UNGROUPED_THOUSANDS, in_table) and not _matches(r"^\d+$", in_column):
        return mark  # This table writes thousands without a mark, and this column all its numbers with one.
    remedy = "that mark may be a thousands separator or a decimal one, so write plain digits, or a fourth decimal"
    raise cells.refusal(name, row, remedy)


def _proves_decimal(mark: str, chunks: list[pa.Array]) -> bool:
    """Whether some cell is a number only if `mark` stands before the decimals."""
    for chunk in chunks:
        for part in (chunk[:_SAMPLE_ROWS], chunk[_SAMPLE_ROWS:]):
            fits = pc.match_substring_regex(part, _NUMBER[mark])
            fits_other = pc.match_substring_regex(part, _NUMBER[_OTHER_MARK[mark]])
            if _any(pc.and_not(fits, fits_other)):
                return True
    return False


def _matches(pattern: str, chunks: list[pa.Array]) -> bool:
    return any(_any(pc.match_substring_regex(chunk, pattern)) for chunk in chunks)


def _any(flags: pa.Array) -> bool:
    return bool(pc.any(flags).as_py())


def _ids_with_arrow(chunk: pa.Array) -> tuple[UInt[np.ndarray, " ids"], Int[np.ndarray, " rows"]]:
    """A chunk's ids and their counts. Raises an `ArrowException` unless all are integers of one 64-bit type."""
    is_stored_as_lists = pa.types.is_nested(chunk.type)
    if not is_stored_as_lists:
        text = pc.ascii_trim_whitespace(pc.replace_substring_regex(chunk.cast(pa.string()), _BETWEEN_IDS, " "))
        chunk = pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    ids = chunk.flatten()
    if ids.null_count or (is_stored_as_lists and len(ids) and not pa.types.is_integer(ids.type)):
        raise pa.ArrowInvalid("Not all are integers.")
    counts = np.nan_to_num(as_numpy(pc.list_value_length(chunk))).astype(np.int32)
    if pa.types.is_unsigned_integer(ids.type):
        return as_numpy(ids), counts
    return as_numpy(ids.cast(pa.int64())).view(np.uint64), counts


def _ids_of_cell(cells: Cells, name: str, row: int, cell: object) -> list[int]:
    ids = []
    for word in filter(None, re.split(_BETWEEN_IDS, "" if cell is None else str(cell))):
        if re.fullmatch(r"[-+]?\d{1,100}", word):
            ids.append(int(word) % 2**64)
        elif re.fullmatch(r"-?\d+(\.\d*)?([eE]\+?\d+)?", word) and _is_exactly_whole(float(word)):
            ids.append(int(float(word)) % 2**64)
        else:
            raise cells.refusal(name, row, "give a list of integers")
    return ids


def _is_exactly_whole(value: float) -> bool:
    return value.is_integer() and abs(value) < _EXACT_FLOATS_BELOW
