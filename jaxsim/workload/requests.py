"""The requests of one simulation, as a pytree."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.workload.limits import (
    MAX_REQUESTS,
    MAX_TOKENS,
    NameRow,
    checked_arrivals_s,
    checked_tokens,
    whole_number,
)
from jaxsim.workload.prefix_tree import Column, PrefixTree, tree_from_ids, tree_of_some


class Workload(Module):
    """Requests in the user's order. Build one with `read_trace`, `generate` or `make_workload`."""

    arrival_s: Float[Column, " requests"]
    prompt_tokens: Int[Column, " requests"]
    output_tokens: Int[Column, " requests"]
    send_order: Int[Column, " requests"] | None  # Stable order of arrival; None if already in it.
    prefixes: PrefixTree | None  # None if no two prompts share a token.
    max_concurrency: Int[Column, ""]  # 0 is an open loop.

    def __len__(self) -> int:
        return self.arrival_s.shape[-1]

    def at_rate(self, scale: float | Float[Array, ""]) -> "Workload":
        """The same requests arriving `scale` times as fast. Differentiable in `scale`."""
        if not isinstance(scale, Tracer):
            scale = float(scale)
            if not 0 < scale < math.inf:
                raise InputError(f"The rate scale is {scale}; give a positive, finite number.")
        arrival_s = self.arrival_s / scale
        if isinstance(arrival_s, np.ndarray):
            checked_arrivals_s(arrival_s, lambda row: f"Request {row} at a rate scale of {scale}")
        return replace(self, arrival_s=arrival_s)

    def closed_loop(self, max_concurrency: int | Int[Array, ""]) -> "Workload":
        """The same requests, each held back after its arrival until fewer than `max_concurrency` are under way."""
        if isinstance(max_concurrency, Tracer):
            return replace(self, max_concurrency=max_concurrency.astype(np.int32))
        places = whole_number("max_concurrency", np.asarray(max_concurrency).item(), 1, MAX_REQUESTS)
        return replace(self, max_concurrency=np.array(places, np.int32))

    def head(self, count: int) -> "Workload":
        """The first `count` requests, or all if there are fewer. Call it outside `jit`."""
        return self.select(np.arange(min(whole_number("The number of requests", count, 1, MAX_REQUESTS), len(self))))

    def select(self, rows: Int[np.ndarray, " chosen"]) -> "Workload":
        """The requests with these indices. Call it outside `jit`."""
        chosen = make_workload(self.arrival_s[rows], self.prompt_tokens[rows], self.output_tokens[rows])
        prefixes = self.prefixes and tree_of_some(self.prefixes, rows, np.asarray(chosen.prompt_tokens))
        return replace(chosen, prefixes=prefixes, max_concurrency=self.max_concurrency)


def make_workload(
    arrival_s: ArrayLike,
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    prefix_ids: Sequence[Iterable[int]] | None = None,
    tokens_per_id: int | None = None,
    max_concurrency: int | None = None,
    *,
    name_row: NameRow = "Request {}".format,
) -> Workload:
    """Check the requests and find their shared prefixes.

    Each of a request's `prefix_ids` names the next `tokens_per_id` tokens of its prompt; tokens past its last id are
    its own. A length of 0 is kept, and the request fails when simulated.
    """
    arrivals_s = checked_arrivals_s(arrival_s, name_row)
    prompts = checked_tokens("prompt length", prompt_tokens, name_row)
    outputs = checked_tokens("output length", output_tokens, name_row)
    for name, column in [("prompt_tokens", prompts), ("output_tokens", outputs), ("prefix_ids", prefix_ids)]:
        if column is not None and len(column) != len(arrivals_s):
            raise InputError(f"{name} has {len(column)} entries and arrival_s {len(arrivals_s)}; give one per request.")
    prefixes = None
    if prefix_ids is not None:
        if tokens_per_id is None:
            raise InputError("prefix_ids needs tokens_per_id, the number of prompt tokens that each id stands for.")
        tokens_per_id = whole_number("tokens_per_id", tokens_per_id, 1, MAX_TOKENS)
        prefixes = tree_from_ids(*_end_to_end(prefix_ids, name_row), tokens_per_id, prompts)
    in_order = np.all(arrivals_s[:-1] <= arrivals_s[1:])
    send_order = None if in_order else np.argsort(arrivals_s, kind="stable").astype(np.int32)
    workload = Workload(arrivals_s, prompts, outputs, send_order, prefixes, np.array(0, np.int32))
    return workload if max_concurrency is None else workload.closed_loop(max_concurrency)


def _end_to_end(prefix_ids: Sequence[Iterable[int]], name_row: NameRow) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, in eight bytes each, which holds signed and unsigned hashes alike; and each request's count."""
    packed, ends = array("Q"), [0]
    for row, ids in enumerate(prefix_ids):
        try:
            packed.extend([_integer(prefix_id) % 2**64 for prefix_id in ids])
        except TypeError:
            raise InputError(f"{name_row(row)}: the prefix ids are {ids!r:.60}; give a list of integers.") from None
        ends.append(len(packed))
    return np.array(packed, np.uint64), np.diff(ends)


def _integer(value: Any) -> int:
    # From 2**53 on, a float may have rounded two different ids to one.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else index(value)
