"""Finding a trace's columns by their names, and the unit of its times."""

import difflib
import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from jaxsim.errors import InputError
from jaxsim.tables import Cells, plain_name

TICKS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_UNIT_WORDS = {
    **dict.fromkeys(["s", "sec", "secs", "seconds"], "s"),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], "ms"),
    **dict.fromkeys(["us", "µs", "usec", "micros", "microseconds"], "us"),
    **dict.fromkeys(["ns", "nanos", "nanoseconds"], "ns"),
}
_TIMES = (
    *("timestamp", "time", "ts", "datetime", "arrival", "arrival_time", "arrived_at"),
    *("start_time", "send_time", "created_at"),
)
_NAMES = {  # The usual names of the column for each role.
    "time": (*_TIMES, *(f"{name}_{unit}" for name in _TIMES for unit in _UNIT_WORDS)),
    "input": (
        *("input_length", "input_len", "input_tokens", "input_toks", "prompt_tokens", "prompt_len", "prompt_length"),
        *("isl", "ContextTokens", "Request tokens", "num_prefill_tokens", "PromptTokenCount"),
    ),
    "output": (
        *("output_length", "output_len", "output_tokens", "output_toks", "completion_tokens"),
        *("osl", "GeneratedTokens", "Response tokens", "num_decode_tokens", "CompletionTokenCount"),
    ),
    "ids": ("hash_ids", "block_hash_ids"),
}
_HOLDS = {"time": "arrival times", "input": "prompt lengths", "output": "output lengths", "ids": "block ids"}
# The plain names by which a published format is known.
_MOONCAKE = {"timestamp", "inputlength", "outputlength"}
_BAILIAN = {"chatid", "parentchatid"}
_BURSTGPT = {"timestamp", "requesttokens", "responsetokens"}

_UNIX_TIMES_S = (1.5e9, 2.2e9)  # The years 2017 to 2039.
_RARE_GAP_S = 10  # Nobody sizes a server for requests this far apart.
BLOCK_SIZE = "blocksize"  # Vidur's column.


def wanted_columns(given: Mapping[str, str]) -> set[str]:
    """The plain names of all the columns that a trace might use, with those that are `given` by role."""
    if unknown := [role for role in given if role not in _NAMES]:
        raise InputError(f"{unknown[0]!r} is not a column of a trace. Name the columns for {', '.join(_NAMES)}.")
    return {BLOCK_SIZE, *(plain_name(str(name)) for names in (*_NAMES.values(), given.values()) for name in names)}


def choose_columns(cells: Cells, given: Mapping[str, str], needed: tuple[str, ...]) -> dict[str, str]:
    """The plain name of the column for each role that has one. A role that is `given` or `needed` must have one."""
    chosen = {}
    for role, usual in _NAMES.items():
        names = (str(given[role]),) if role in given else usual
        found = [name for name in dict.fromkeys(map(plain_name, names)) if name in cells.columns]
        remedy = f"--trace-columns {role}=NAME (columns={{'{role}': NAME}} in Python)"
        if len(found) > 1:
            both = " and ".join(cells.spelling[name] for name in found)
            raise InputError(f"{cells.source}: {both} could each hold the {_HOLDS[role]}. Choose with {remedy}.")
        if found:
            chosen[role] = found[0]
        elif role in given or role in needed:
            missing = f"named {given[role]!r}" if role in given else f"of {_HOLDS[role]}, such as {usual[0]}"
            if role == "time" and role not in given:
                remedy += ", or draw them with --request-rate"
            raise InputError(
                f"{cells.source} has no column {missing}. {_did_you_mean(cells, names)}"
                f"It has {', '.join(cells.spelling.values()):.300}. Name the {_HOLDS[role]} with {remedy}."
            )
    return chosen


def _did_you_mean(cells: Cells, names: tuple[str, ...]) -> str:
    near = [
        each for name in names for each in difflib.get_close_matches(plain_name(name), cells.spelling, n=1, cutoff=0.85)
    ]
    return f"Did you mean {cells.spelling[near[0]]}? " if near else ""


def is_burstgpt(cells: Cells) -> bool:
    """Whether a table has the columns of the BurstGPT trace."""
    return cells.spelling.keys() >= _BURSTGPT


def known_time_unit(cells: Cells, name: str, times: Float[np.ndarray, " rows"]) -> str | None:
    """The unit that the column's name ends in, or that a published format gives it."""
    words = re.findall(r"[A-Z]?[a-zµ]+|[A-Z]+", cells.spelling[name])
    if len(words) > 1 and words[-1].lower() in _UNIT_WORDS:
        return _UNIT_WORDS[words[-1].lower()]
    if name == "arrivedat" or (name == "timestamp" and is_burstgpt(cells)):  # The first is Vidur's.
        return "s"
    if name == "timestamp" and cells.spelling.keys() >= _MOONCAKE:
        return _unit_under_mooncakes_names(cells, times)
    return None


def _unit_under_mooncakes_names(cells: Cells, times: Float[np.ndarray, " rows"]) -> str | None:
    """The unit of `timestamp`: milliseconds in Mooncake, but seconds in GuideLLM and Bailian, which share its names."""
    names = cells.spelling.keys()
    if names & _BAILIAN:
        return "s" if names >= _BAILIAN else None
    if unit := unix_time_unit(times.min()):
        return unit
    if "hashids" not in names:
        return None
    # Mooncake's own clock is whole. One that is not was rescaled, or is in seconds, and then its gaps are small.
    mean_gap = np.ptp(times) / max(len(times) - 1, 1)
    return "ms" if mean_gap >= _RARE_GAP_S or not (times % 1).any() else None


def unix_time_unit(time: float) -> str | None:
    """The unit in which `time` is a Unix time of these years, if there is one."""
    for unit, ticks_per_s in TICKS_PER_S.items():
        if _UNIX_TIMES_S[0] <= time / ticks_per_s < _UNIX_TIMES_S[1]:
            return unit
    return None
