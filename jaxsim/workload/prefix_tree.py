"""The tree of the prompt tokens that requests have in common."""

from array import array
from collections.abc import Sequence
from itertools import compress, count, pairwise
from operator import ne

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int

# Columns are built as NumPy arrays, which compiles nothing, and become JAX's under a transformation.
Column = Array | np.ndarray


class PrefixTree(eqx.Module):
    """The path-compressed tree of the prompt tokens that two or more requests share.

    Node 0 is the root and covers nothing. Node v covers tokens [end_tokens[parent[v]], end_tokens[v]), at least one,
    and comes after its parent. A request shares all of every node from the root to its leaf, and nothing beyond.
    When that is its whole prompt, its leaf covers just the last token, which an engine always recomputes.
    """

    parent: Int[Column, " nodes"]
    end_tokens: Int[Column, " nodes"]
    leaf: Int[Column, " requests"]


def tree_from_ids(
    prefix_ids: Sequence[array], tokens_per_id: int, prompt_tokens: Int[np.ndarray, " requests"]
) -> PrefixTree | None:
    """Two prompts are equal as far as all their ids are, and no further than the shorter one."""
    prompts = [
        (ids[: -(-tokens // tokens_per_id)], min(tokens, len(ids) * tokens_per_id))
        for ids, tokens in zip(prefix_ids, prompt_tokens.tolist(), strict=True)
    ]
    # In sorted order a prompt shares most with a neighbour, and every node ends where two neighbours part.
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    parent, end_tokens, path = [0], [0], [0]
    forks = [0]
    for (ids, tokens), (next_ids, next_tokens) in pairwise(map(prompts.__getitem__, order)):
        equal_ids = next(compress(count(), map(ne, ids, next_ids)), len(ids))
        shared_tokens = min(equal_ids * tokens_per_id, tokens, next_tokens)
        below = 0
        while end_tokens[path[-1]] > shared_tokens:
            below = path.pop()
        if end_tokens[path[-1]] < shared_tokens:
            parent.append(path[-1])
            end_tokens.append(shared_tokens)
            path.append(len(parent) - 1)
            if below:
                parent[below] = path[-1]
        forks.append(path[-1])
    ends, before, after = np.array(end_tokens), np.array(forks), np.array([*forks[1:], 0])
    leaf = np.empty_like(before)
    leaf[order] = np.where(ends[before] > ends[after], before, after)
    return _finish(np.array(parent), ends, leaf, prompt_tokens)


def tree_from_groups(
    group: Int[np.ndarray, " requests"], prefix_tokens: int, prompt_tokens: Int[np.ndarray, " requests"]
) -> PrefixTree | None:
    """The requests of one group share their first `prefix_tokens`."""
    shared = (np.bincount(group) >= 2) & (prefix_tokens > 0)
    end_tokens = np.append(0, np.full(shared.sum(), prefix_tokens))
    leaf = np.where(shared, np.cumsum(shared), 0)[group]
    return _finish(np.zeros_like(end_tokens), end_tokens, leaf, prompt_tokens)


def tree_of_first(tree: PrefixTree, prompt_tokens: Int[np.ndarray, " first"]) -> PrefixTree | None:
    """What the first requests, whose prompt lengths are given, share among themselves."""
    parent, leaf = np.asarray(tree.parent), np.asarray(tree.leaf)[: len(prompt_tokens)]
    sharers = np.bincount(leaf, minlength=len(parent))
    for node in range(len(parent) - 1, 0, -1):
        sharers[parent[node]] += sharers[node]
    kept = sharers >= 2
    kept[parent[sharers == sharers[parent]]] = False  # All its sharers go on to one child, which absorbs it.
    kept[0] = True
    nearest_kept = np.cumsum(kept) - 1
    for node in np.flatnonzero(~kept).tolist():
        nearest_kept[node] = nearest_kept[parent[node]]
    return _finish(nearest_kept[parent[kept]], np.asarray(tree.end_tokens)[kept], nearest_kept[leaf], prompt_tokens)


def _finish(
    parent: Int[np.ndarray, " nodes"],
    end_tokens: Int[np.ndarray, " nodes"],
    leaf: Int[np.ndarray, " requests"],
    prompt_tokens: Int[np.ndarray, " requests"],
) -> PrefixTree | None:
    """Split the last token off wholly shared prompts, and number parents before their children."""
    if len(parent) == 1:
        return None
    last = np.unique(leaf[end_tokens[leaf] == prompt_tokens])
    split = last[end_tokens[last] - end_tokens[parent[last]] > 1]
    added = len(parent) + np.arange(len(split))
    parent, end_tokens = np.append(parent, parent[split]), np.append(end_tokens, end_tokens[split] - 1)
    parent[split] = added
    order = np.argsort(end_tokens, kind="stable")
    number = np.argsort(order).astype(np.int32)
    return PrefixTree(number[parent[order]], end_tokens[order].astype(np.int32), number[leaf])
