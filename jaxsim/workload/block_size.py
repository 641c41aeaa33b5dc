"""How many tokens each of a trace's ids stands for."""

import numpy as np
from jaxtyping import Int

from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_TOKENS, NameRow, whole_number

Counts = Int[np.ndarray, " requests"]

_REMEDY = "Give the tokens per id with --trace-block-size (block_size in Python)."


def infer_block_size(prompt_tokens: Counts, id_counts: Counts, source: str, name_row: NameRow) -> int:
    """The block size for which every prompt has ceil(tokens / size) ids."""
    at_least = np.where(id_counts > 0, -(-prompt_tokens // np.maximum(id_counts, 1)), 1)
    at_most = np.where(id_counts > 1, (prompt_tokens - 1) // np.maximum(id_counts - 1, 1), MAX_TOKENS)
    least, most = int(at_least.max()), int(at_most.min())
    if least > most:
        row = int((np.maximum.accumulate(at_least) > np.minimum.accumulate(at_most)).argmax())
        raise InputError(
            f"{name_row(row)}: {id_counts[row]} ids for {prompt_tokens[row]} tokens fit no block size "
            f"that all the rows so far fit. {_REMEDY}"
        )
    if least == most or id_counts.max() == 1:  # With one id a prompt, all sizes mean the same.
        return least
    powers = [2**power for power in range(most.bit_length()) if 2**power >= least]
    if len(powers) != 1:
        raise InputError(f"{source}: the ids fit any block size from {least} to {most}. {_REMEDY}")
    return powers[0]


def checked_block_size(
    block_size: float, prompt_tokens: Counts, output_tokens: Counts, id_counts: Counts, name_row: NameRow
) -> int:
    """A partly filled last block may have an id or not, and ids may go on over the output, as Vidur's do."""
    size = whole_number("The trace's block size", block_size, 1, MAX_TOKENS)
    covered = id_counts.astype(np.int64) * size - prompt_tokens
    misfit = (id_counts > 0) & (np.abs(covered) >= size) & (np.abs(covered - output_tokens) >= size)
    if misfit.any():
        row = int(misfit.argmax())
        raise InputError(
            f"{name_row(row)}: {id_counts[row]} ids for {prompt_tokens[row]} tokens do not fit a block size of "
            f"{size}; give one id for each block, or another block size."
        )
    return size
