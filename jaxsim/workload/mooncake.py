"""Mooncake's traces: one JSON object a line, with times in milliseconds and an id for each block of the prompt."""

import json
import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_TOKENS, NameRow, checked_tokens, whole_number
from jaxsim.workload.requests import Workload, make_workload, packed_ids
from jaxsim.workload.rows import Rows, is_blank_or_comment, plain_name

_plain_key = lru_cache(plain_name)


def read_mooncake(lines: Iterator[str], file_name: str, block_size: int | None) -> Workload:
    rows, timestamps_ms, hash_ids = Rows(file_name), array("d"), []
    no_ids = array("Q")
    for number, line in enumerate(lines, 1):
        if is_blank_or_comment(line):
            continue
        try:
            fields = _fields(line)
            timestamps_ms.append(_number(fields, "timestamp"))
            rows.add(number, _number(fields, "input_length"), _number(fields, "output_length"))
        except InputError as error:
            raise InputError(f"{rows.name_line(number)}: {error}") from None
        ids = fields.get("hashids")
        hash_ids.append(no_ids if ids is None else packed_ids(ids, number, rows.name_line))
    arrival_s = _arrivals_s(np.asarray(timestamps_ms), rows.name_row)
    prompt_tokens = checked_tokens("prompt length", rows.prompt_tokens, rows.name_row)
    id_counts = np.where(prompt_tokens > 0, np.fromiter(map(len, hash_ids), int), 0)
    if not id_counts.any():
        return make_workload(arrival_s, prompt_tokens, rows.output_tokens, name_row=rows.name_row)
    if block_size is None:
        block_size = _infer_block_size(prompt_tokens, id_counts, rows)
    else:
        _check_block_size(block_size, prompt_tokens, id_counts, rows.name_row)
    return make_workload(arrival_s, prompt_tokens, rows.output_tokens, hash_ids, block_size, name_row=rows.name_row)


def _fields(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError("the line is not one whole JSON object; write one on each line, with no array around them.")
    fields = {_plain_key(key): value for key, value in record.items()}
    if "chatid" in fields and "parentchatid" in fields:
        raise InputError(
            "this is a Qwen Bailian trace, whose timestamps are seconds. To read it as a Mooncake trace, "
            "multiply them by 1000 and remove chat_id."
        )
    return fields


def _number(fields: dict[str, Any], name: str) -> float:
    value = fields.get(_plain_key(name))
    if value is None:
        raise InputError(f"{name} is missing; every request needs timestamp (ms), input_length and output_length.")
    if type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise InputError(f"{name} is {json.dumps(value):.60}; give a finite number.")


def _arrivals_s(timestamps_ms: Float[np.ndarray, " rows"], name_row: NameRow) -> Float[np.ndarray, " rows"]:
    earliest = timestamps_ms.min()
    if 1.5e9 <= earliest < 2e9 or earliest >= 1e14:  # The years 2017 to 2033 in seconds; any date in finer units.
        raise InputError(
            f"{name_row(int(timestamps_ms.argmin()))}: timestamp {earliest:.0f} looks like a Unix time in another unit "
            "than milliseconds; give milliseconds from the start of the trace."
        )
    return (timestamps_ms - (earliest if earliest >= 1e11 else 0)) / 1000


def _infer_block_size(prompt_tokens: Int[np.ndarray, " rows"], id_counts: Int[np.ndarray, " rows"], rows: Rows) -> int:
    """The block size for which every prompt has ceil(tokens / size) ids."""
    at_least = np.where(id_counts > 0, -(-prompt_tokens // np.maximum(id_counts, 1)), 1)
    at_most = np.where(id_counts > 1, (prompt_tokens - 1) // np.maximum(id_counts - 1, 1), MAX_TOKENS)
    least, most = int(at_least.max()), int(at_most.min())
    remedy = "Give the tokens per id with --trace-block-size (block_size in Python)."
    if least > most:
        row = int((np.maximum.accumulate(at_least) > np.minimum.accumulate(at_most)).argmax())
        raise InputError(
            f"{rows.name_row(row)}: {id_counts[row]} hash_ids for {prompt_tokens[row]} tokens fit no block size "
            f"that all the lines so far fit. {remedy}"
        )
    if least == most or id_counts.max() == 1:  # With one id a prompt, all sizes mean the same.
        return least
    powers = [2**power for power in range(most.bit_length()) if 2**power >= least]
    if len(powers) != 1:
        raise InputError(f"{rows.file_name}: the hash_ids fit any block size from {least} to {most}. {remedy}")
    return powers[0]


def _check_block_size(
    block_size: int, prompt_tokens: Int[np.ndarray, " rows"], id_counts: Int[np.ndarray, " rows"], name_row: NameRow
) -> None:
    """A partly filled last block may have an id or not."""
    block_size = whole_number("The trace's block size", block_size, 1, MAX_TOKENS)
    misfit = (id_counts > 0) & (np.abs(id_counts * block_size - prompt_tokens) >= block_size)
    if misfit.any():
        row = int(misfit.argmax())
        raise InputError(
            f"{name_row(row)}: {id_counts[row]} hash_ids for {prompt_tokens[row]} tokens do not fit a block size of "
            f"{block_size}; give one id for each block, or another block size."
        )
