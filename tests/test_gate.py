import dataclasses

import pandas as pd
import pytest
import synthetic_frontier as files

from jaxsim.fit import profile_gate, read_profile
from jaxsim.fit.kernels.gate import shape_checks

MEDIAN = "time_stats.attn_prefill.median"


def gate(folder, *tables, **options):
    """Each table is one tensor-parallel size: 1, then 2."""
    rows = pd.concat(each.assign(num_tensor_parallel_workers=2**index) for index, each in enumerate(tables))
    return profile_gate(read_profile(files.write(folder, attention=rows), folder / "config.json", "h100"), **options)


def test_a_lawful_profile_passes(tmp_path):
    result = gate(tmp_path, files.attention())
    each = result.by_degree[1]
    assert (result.verdict, each.contexts, each.folds, each.held_out.rows) == ("pass", 7, 7, 42)
    assert each.grid_percent < 0.1
    assert each.monotone_in_q and each.monotone_in_kv and each.non_negative


def test_one_erratic_degree_fails_the_profile(tmp_path):
    erratic = files.attention()
    erratic.loc[erratic.kv_cache_size.isin([128, 1024, 4096]), MEDIAN] *= 1.5
    result = gate(tmp_path, files.attention(), erratic)
    assert [result.verdict, *(each.verdict for each in result.by_degree.values())] == ["fail", "pass", "fail"]
    assert result.by_degree[2].held_out.mean_percent > result.by_degree[2].grid_percent


def test_the_limit_is_five_percent_of_mean_error(tmp_path):
    each = gate(tmp_path, files.attention()).by_degree[1]
    assert dataclasses.replace(each, errors=pd.Series([0.099, 0.0])).verdict == "pass"
    assert dataclasses.replace(each, errors=pd.Series([-0.051, 0.051])).verdict == "fail"


def test_too_few_contexts_is_neither_a_pass_nor_a_fail(tmp_path):
    result = gate(tmp_path, files.attention(), files.attention(contexts=(512,)))
    assert result.verdict == "too few contexts"
    assert result.by_degree[2].held_out is None
    assert result.by_degree[2].grid_percent < 0.1


def test_many_contexts_are_left_out_in_groups_unless_asked(tmp_path):
    rows = files.attention(contexts=range(100, 3000, 100))
    assert [gate(tmp_path, rows, singly=singly).by_degree[1].folds for singly in (False, True)] == [8, 30]


@pytest.mark.parametrize(
    ("law", "checks"),
    [
        (lambda q, kv: q + kv, (True, True, True)),
        (lambda q, kv: abs(q - 300) + kv, (False, True, True)),
        (lambda q, kv: q + 9000 - abs(kv - 3000), (True, False, True)),
        (lambda q, kv: q + kv - 2, (True, True, False)),
    ],
)
def test_the_shape_is_checked_between_and_beyond_the_measured_sizes(law, checks):
    assert shape_checks(law, pd.DataFrame({"tokens": [16, 512], "cached": [0, 2048]})) == checks
