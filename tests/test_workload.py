"""Workloads from arrays, and generated ones."""

import inspect
import math
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

from jaxsim.errors import InputError
from jaxsim.workload import generate, make_workload

COLUMNS = {"arrival_s": [2.0, 0.0, 2.0, 1.0], "prompt_tokens": [5, 0, 7, 8], "output_tokens": [1, 2, 0, 4]}


def test_requests_keep_their_order_and_are_sent_in_stable_order_of_arrival():
    workload = make_workload(**COLUMNS)
    assert {name: getattr(workload, name).tolist() for name in COLUMNS} == COLUMNS
    assert workload.send_order.tolist() == [1, 3, 0, 2]
    assert workload.head(3).send_order.tolist() == [1, 0, 2]
    assert make_workload([0, 0, 1], [1, 1, 1], [1, 1, 1]).send_order is None


def test_head_keeps_the_closed_loop_and_stops_at_the_end():
    workload = make_workload(**COLUMNS, max_concurrency=3)
    assert (len(workload.head(2)), len(workload.head(9)), workload.head(2).max_concurrency) == (2, 4, 3)
    assert make_workload(**COLUMNS).max_concurrency == 0


@pytest.mark.parametrize(
    ("column", "value"),
    [(column, value) for column in COLUMNS for value in (math.nan, math.inf, -1, 2**40)]
    + [("prompt_tokens", 1.5), ("output_tokens", 2**24 + 1)],
)
def test_a_bad_value_is_refused_with_its_row(column, value):
    with pytest.raises(InputError, match="Request 2: "):
        make_workload(**COLUMNS | {column: [1, 1, value, 1]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arrival_s": []}, "number of requests is 0"),
        ({"arrival_s": np.arange(4).astype("timedelta64[ms]")}, "plain number"),
        ({"output_tokens": [1]}, "one per request"),
        ({"prefix_ids": [[1]] * 3, "tokens_per_id": 4}, "one per request"),
        ({"prefix_ids": [[1]] * 4}, "needs tokens_per_id"),
        ({"prefix_ids": [[1], [1.5], [], []], "tokens_per_id": 4}, "Request 1: .* integers"),
        ({"max_concurrency": 0}, "max_concurrency is 0"),
    ],
)
def test_columns_that_do_not_make_a_workload_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        make_workload(**COLUMNS | change)


def test_the_rate_scale_divides_arrival_times_and_is_differentiable():
    workload = make_workload(**COLUMNS)
    assert workload.at_rate(2).arrival_s.tolist() == [1.0, 0.0, 1.0, 0.5]
    assert jax.jit(jax.grad(lambda scale: workload.at_rate(scale).arrival_s.sum()))(2.0) == -5 / 2**2


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf, 1e-12])
def test_an_unusable_rate_scale_is_refused(scale):
    with pytest.raises(InputError, match="rate scale"):
        make_workload(**COLUMNS).at_rate(scale)


def test_the_concurrency_limit_can_sit_on_a_vmap_axis():
    workloads = jax.vmap(make_workload(**COLUMNS).closed_loop)(np.array([1, 8]))
    assert (workloads.max_concurrency.tolist(), len(workloads)) == ([1, 8], 4)


def test_building_a_workload_needs_neither_pandas_nor_a_device():
    script = """
import sys, jax, numpy
from jaxsim.workload import generate
workload = generate(9, 8, 7, 6.0, prefix_len=5).at_rate(2).closed_loop(4).head(3)
assert all(type(leaf) is numpy.ndarray for leaf in jax.tree.leaves(workload)) and "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("burstiness", [0.25, 1.0, 4.0])
def test_gaps_are_gamma_and_the_last_request_leaves_at_count_over_rate(burstiness):
    arrival_s = generate(20_000, 8, 8, request_rate=5.0, burstiness=burstiness).arrival_s
    assert arrival_s[-1] == 4000
    assert stats.kstest(np.diff(arrival_s), stats.gamma(burstiness, scale=0.2 / burstiness).cdf).pvalue > 0.01


def test_the_extremes_of_rate_and_burstiness():
    assert generate(4, 8, 8).arrival_s.tolist() == [0, 0, 0, 0]
    assert generate(4, 8, 8, request_rate=2, burstiness=math.inf).arrival_s.tolist() == [0.5, 1, 1.5, 2]
    assert generate(4, 8, 8, request_rate=2, burstiness=1e-9).arrival_s[-1] == 2


def test_lengths_fill_their_range_and_the_prefix_comes_on_top():
    workload = generate(2000, input_len=10, output_len=1, range_ratio=0.25, prefix_len=100)
    assert set(workload.prompt_tokens.tolist()) == set(range(107, 114))
    assert set(workload.output_tokens.tolist()) == {1, 2}


def test_only_the_seed_changes_the_draws():
    first = generate(50, 100, 100, request_rate=1, range_ratio=0.5, seed=1)
    burstier = generate(50, 100, 100, request_rate=9, burstiness=0.3, range_ratio=0.5, seed=1)
    reseeded = generate(50, 100, 100, request_rate=1, range_ratio=0.5, seed=2)
    assert np.array_equal(first.prompt_tokens, burstier.prompt_tokens)
    assert not np.array_equal(first.prompt_tokens, reseeded.prompt_tokens)
    assert not np.array_equal(first.arrival_s, reseeded.arrival_s)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_prompts", 0),
        ("num_prompts", 10**12),
        ("input_len", 0),
        ("output_len", 2.5),
        ("request_rate", 0),
        ("request_rate", math.nan),
        ("burstiness", 0),
        ("range_ratio", 1),
        ("prefix_len", -1),
        ("num_prefixes", 0),
        ("seed", -1),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"{name} is"):  # Unwrapped, or the suite's type checks would refuse first.
        inspect.unwrap(generate)(**{"num_prompts": 4, "input_len": 8, "output_len": 8} | {name: value})
