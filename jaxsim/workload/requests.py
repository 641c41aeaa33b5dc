"""The requests of one simulation, as a pytree, and building them from arrays."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np
from jax.core import Tracer
from jaxtyping import Float, Int, Real, UInt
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

Integer = int | np.integer
Scalar = float | Integer | Real[Column, ""]


class Workload(Module):
    """The requests to simulate, as a pytree. Build one with `read_trace`, `generate` or `make_workload`.

    Attributes:
        arrival_s: Each request's arrival, in seconds from the start. Requests stay in the order that they were given.
        prompt_tokens: The length of each prompt, with any shared prefix.
        output_tokens: The length of each output.
        send_order: The requests' indices in stable order of arrival, or None if they are in that order already.
        prefixes: The tree of the tokens that prompts share, or None if no two share any.
        max_concurrency: The most requests under way at once, or 0 for no limit.
    """

    arrival_s: Float[Column, " requests"]
    prompt_tokens: Int[Column, " requests"]
    output_tokens: Int[Column, " requests"]
    send_order: Int[Column, " requests"] | None
    prefixes: PrefixTree | None
    max_concurrency: Int[Column, ""]

    def __len__(self) -> int:
        return self.arrival_s.shape[-1]

    def at_rate(self, scale: Scalar) -> "Workload":
        """Speed the arrivals up or slow them down.

        Args:
            scale: Every arrival time is divided by it. It may be traced, and the result is differentiable in it.

        Returns:
            The same requests, arriving `scale` times as fast.
        """
        if not isinstance(scale, Tracer):
            scale = float(scale)
            if not 0 < scale < math.inf:
                raise InputError(f"The rate scale is {scale}; give a positive, finite number.")
        arrival_s = self.arrival_s / scale
        if isinstance(arrival_s, np.ndarray):
            checked_arrivals_s(arrival_s, lambda row: f"Request {row} at a rate scale of {scale}")
        return replace(self, arrival_s=arrival_s)

    def closed_loop(self, max_concurrency: Scalar) -> "Workload":
        """Limit the requests under way, as `vllm bench serve --max-concurrency` does.

        Args:
            max_concurrency: The most requests under way at once. It may be traced.

        Returns:
            The same requests, each held back after its arrival until fewer than that are under way.
        """
        if isinstance(max_concurrency, Tracer):
            return replace(self, max_concurrency=max_concurrency.astype(np.int32))
        limit = whole_number("max_concurrency", np.asarray(max_concurrency).item(), 1, MAX_REQUESTS)
        return replace(self, max_concurrency=np.array(limit, np.int32))

    def head(self, count: Integer) -> "Workload":
        """Keep the first requests. Call it outside `jit`.

        Args:
            count: How many to keep.

        Returns:
            The first `count` requests, or all if there are fewer.
        """
        return self.select(np.arange(min(whole_number("The number of requests", count, 1, MAX_REQUESTS), len(self))))

    def select(self, rows: Int[np.ndarray, " chosen"]) -> "Workload":
        """Keep some of the requests. Call it outside `jit`.

        Args:
            rows: Their indices.

        Returns:
            Those requests in that order, with the prefixes that they share among themselves.
        """
        chosen = make_workload(self.arrival_s[rows], self.prompt_tokens[rows], self.output_tokens[rows])
        prefixes = self.prefixes and tree_of_some(self.prefixes, rows, np.asarray(chosen.prompt_tokens))
        return replace(chosen, prefixes=prefixes, max_concurrency=self.max_concurrency)


def make_workload(
    arrival_s: ArrayLike,
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    prefix_ids: Sequence[Iterable[Integer]] | None = None,
    tokens_per_id: Integer | None = None,
    max_concurrency: int | None = None,
    *,
    name_row: NameRow = "Request {}".format,
) -> Workload:
    """Build a workload from arrays: check them, and find the prefixes that prompts share.

    Args:
        arrival_s: Each request's arrival, in seconds from the start, in any order.
        prompt_tokens: The length of each prompt. A request with a length of 0 is kept, and fails when simulated.
        output_tokens: The length of each output.
        prefix_ids: For each request, an integer id for each block of its prompt. Two prompts share tokens as far as
            all their ids agree, and tokens past a prompt's last id are its own. By default, nothing is shared.
        tokens_per_id: The tokens in such a block. It is needed with `prefix_ids`.
        max_concurrency: The most requests under way at once, as in `Workload.closed_loop`. By default, no limit.
        name_row: A function that names the request with a given index in errors. The default gives "Request 7".

    Returns:
        The workload.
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


def _end_to_end(
    prefix_ids: Sequence[Iterable[Integer]], name_row: NameRow
) -> tuple[UInt[np.ndarray, " ids"], Int[np.ndarray, " requests"]]:
    """All the ids end to end, modulo 2**64 to hold signed and unsigned hashes alike, and each request's count."""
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
