"""A column with a list of integer ids in each cell, stored as lists or as text such as `[1, 2]` or `1|2`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, UInt

from jaxsim.tables.cells import Cells, as_numpy

_BETWEEN = r"""[\s,;|\[\]()"']+"""


def id_lists(cells: Cells, name: str) -> tuple[UInt[np.ndarray, " ids"], Int[np.ndarray, " rows"]]:
    """All the ids, end to end, and how many each row has. Signed and unsigned 64-bit hashes are both kept apart."""
    ids, counts, first = [], [], 0
    for part in cells.columns[name]:
        try:
            lists = part if pa.types.is_nested(part.type) else _split(part)
            flat = lists.flatten()
            if flat.null_count or not (len(flat) == 0 or pa.types.is_integer(flat.type) or lists is not part):
                raise pa.ArrowInvalid
            found = as_numpy(flat.cast(pa.uint64() if pa.types.is_unsigned_integer(flat.type) else pa.int64()))
            found = as_numpy(flat) if flat.type == pa.uint32() else found.view(np.uint64)
            lengths = np.nan_to_num(as_numpy(pc.list_value_length(lists))).astype(np.int32)
        except (pa.ArrowException, AttributeError):
            rows = [_one_by_one(cells, name, first + row, cell) for row, cell in enumerate(part.to_pylist())]
            found = np.array([each for row in rows for each in row], np.uint64)
            lengths = np.array(list(map(len, rows)), np.int32)
        ids.append(found.astype(np.uint32, copy=False) if found.max(initial=0) < 2**32 else found)
        counts.append(lengths)
        first += len(part)
    return np.concatenate(ids), np.concatenate(counts)


def _split(part: pa.Array) -> pa.Array:
    text = pc.ascii_trim_whitespace(pc.replace_substring_regex(part.cast(pa.string()), _BETWEEN, " "))
    return pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))


def _one_by_one(cells: Cells, name: str, row: int, cell: object) -> list[int]:
    ids = []
    for word in filter(None, re.split(_BETWEEN, "" if cell is None else str(cell))):
        if re.fullmatch(r"[-+]?\d{1,100}", word):
            ids.append(int(word) % 2**64)
        # From 2**53 on, a float may have rounded two different ids to one.
        elif re.fullmatch(r"-?\d+(\.\d*)?([eE]\+?\d+)?", word) and abs(float(word)) < 2**53 and float(word) % 1 == 0:
            ids.append(int(float(word)) % 2**64)
        else:
            raise cells.refusal(name, row, "give a list of integers")
    return ids
