"""The prefix tree against prompts compared token by token."""

from itertools import combinations, takewhile

import numpy as np
import pytest

from jaxsim.workload import generate, make_workload


def shared_by_brute_force(prompt_tokens, prefix_ids, tokens_per_id):
    prompts = [
        [ids[token // tokens_per_id] for token in range(min(tokens, len(ids) * tokens_per_id))]
        for tokens, ids in zip(prompt_tokens, prefix_ids, strict=True)
    ]
    shared = np.zeros((len(prompts), len(prompts)), int)
    for one, other in combinations(range(len(prompts)), 2):
        pairs = zip(prompts[one], prompts[other], strict=False)
        shared[one, other] = shared[other, one] = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return shared


def assert_is_the_tree_of(workload, shared):
    tree = workload.prefixes
    assert (tree is None) == (not shared.any())
    if tree is None:
        return
    parent, end_tokens, leaf = tree.parent, tree.end_tokens, tree.leaf
    assert parent.dtype == end_tokens.dtype == leaf.dtype == np.int32
    assert (parent[0], end_tokens[0]) == (0, 0)
    width = end_tokens - end_tokens[parent]
    assert (width[1:] > 0).all() and (parent[1:] < np.arange(1, len(parent))).all()
    on_path = np.zeros((len(leaf), len(parent)), int)
    for request, node in enumerate(leaf):
        while node:
            on_path[request, node], node = 1, parent[node]
    in_common = on_path * width @ on_path.T
    np.fill_diagonal(in_common, 0)
    np.testing.assert_array_equal(in_common, shared)
    np.testing.assert_array_equal(end_tokens[leaf], shared.max(axis=1))
    sharers = on_path.sum(axis=0)
    assert (sharers[1:] >= 2).all()
    last_tokens = leaf[(end_tokens[leaf] == workload.prompt_tokens) & (leaf > 0)]
    assert (width[last_tokens] == 1).all()
    could_join_parent = np.flatnonzero((sharers == sharers[parent]) & (parent > 0))
    assert set(could_join_parent) <= set(last_tokens)


@pytest.mark.parametrize("seed", range(6))
def test_the_tree_holds_exactly_what_each_pair_of_prompts_shares(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        count, tokens_per_id = rng.integers(1, 16), rng.integers(1, 6)
        prompt_tokens = rng.integers(0, 5 * tokens_per_id, count)
        prefix_ids = [rng.choice(3, rng.integers(0, 7), p=[0.7, 0.2, 0.1]) for _ in range(count)]
        workload = make_workload(np.zeros(count), prompt_tokens, np.ones(count), prefix_ids, tokens_per_id)
        shared = shared_by_brute_force(prompt_tokens, prefix_ids, tokens_per_id)
        assert_is_the_tree_of(workload, shared)
        first = rng.integers(1, count + 1)
        assert_is_the_tree_of(workload.head(first), shared[:first, :first])


def test_a_wholly_shared_prompt_ends_in_a_node_of_one_token():
    tree = make_workload([0, 0, 0], [700, 900, 600], [1, 1, 1], [[2**63, 5], [2**63, 5], [2**63, -5]], 512).prefixes
    assert tree.parent.tolist() == [0, 0, 1, 2]
    assert tree.end_tokens.tolist() == [0, 512, 699, 700]
    assert tree.leaf.tolist() == [3, 3, 1]


@pytest.mark.parametrize(("count", "num_prefixes", "sharers"), [(12, 3, [4, 4, 4]), (5, 4, [2]), (4, 9, [])])
def test_generated_prefixes_are_equally_common(count, num_prefixes, sharers):
    workload = generate(count, 3, 3, prefix_len=20, num_prefixes=num_prefixes)
    leaf = workload.prefixes.leaf if workload.prefixes else np.zeros(count, int)
    assert np.bincount(leaf)[1:].tolist() == sharers
    assert_is_the_tree_of(workload, 20 * ((leaf == leaf[:, None]) & (leaf > 0) & ~np.eye(count, dtype=bool)))


def test_generated_prompts_share_nothing_without_a_prefix():
    assert generate(10, 3, 3).prefixes is None
