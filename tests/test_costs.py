import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxsim.costs import (
    Curve,
    RampPrefill,
    ReferencePrefill,
    builtin_costs,
    expected_active_experts,
    load_costs,
    outside_measured_range,
    save_costs,
)
from jaxsim.errors import InputError
from jaxsim.specs import load_gpu, load_model

LLAMA, QWEN = load_model("Meta-Llama-3.1-8B"), load_model("Qwen3-30B-A3B")
COSTS = builtin_costs(QWEN, load_gpu("rtxpro6000"))


def test_a_curve_has_stairs_between_close_knots_lines_between_distant_ones_and_then_grows_in_proportion():
    curve = Curve(np.array([10.0, 5.0, -32.0]), (16, 32, 64))
    assert curve(np.array([1, 16, 17, 32, 48, 64, 640])).tolist() == [10, 10, 15, 15, 31, 47, 470]


def test_the_reference_form_is_base_plus_kv_times_a_plus_b_q():
    prefill = ReferencePrefill(np.array([1.0, 8.0, 0.5, 0.25]), (16, 48))
    assert prefill(np.array(32), np.array(100)) == (1 + 8 / 2) + 100 * (0.5 + 0.25 * 32)


def test_a_chunk_longer_than_any_measured_costs_as_its_parts_in_turn():
    prefill = RampPrefill(np.array([1.0, 2.0, 3.0, 4.0]), (16, 512), (0, 1024))
    parts = prefill(np.full(8, 512), 100 + 512 * np.arange(8))
    assert prefill(np.array(8 * 512), np.array(100)) == pytest.approx(parts.sum())


def test_expected_experts_match_random_routing():
    rng = np.random.default_rng(0)
    routes = rng.random((400, 20, QWEN.experts)).argsort()[..., : QWEN.experts_per_token]
    mean = np.mean([len(np.unique(route)) for route in routes])
    assert expected_active_experts(QWEN, np.array([1, 20])) == pytest.approx([8, mean], rel=0.01)


def test_kernels_are_float_arrays_and_serve_any_depth():
    kernels = COSTS.kernels(dataclasses.replace(QWEN, kinds=[(kind, range(2)) for kind, _ in QWEN.kinds]), 2)
    assert {(isinstance(leaf, jax.Array), leaf.dtype.name) for leaf in jax.tree.leaves(kernels)} == {(True, "float64")}


def test_what_was_not_profiled_is_refused():
    with pytest.raises(InputError, match="hidden_size is 4096, not 2048"):
        COSTS.kernels(LLAMA, 1)
    with pytest.raises(InputError, match="Choose 1 or 2"):
        COSTS.kernels(QWEN, 4)
    with pytest.raises(InputError, match="precision is fp8, not bf16"):
        COSTS.kernels(QWEN.quantized("fp8"), 1)


def test_leaving_the_measured_range_is_put_in_words():
    kernels = COSTS.kernels(QWEN, 1)
    assert outside_measured_range(kernels, 16384, 2048, 129) == []
    for sizes, words in [
        ((16385, 2048, 128), "Contexts reach 16,385"),
        ((16384, 8192, 128), "stops at 2,048"),
        ((16384, 2048, 200), "at most 128 decodes"),
        ((16384, 2048, 257), "stops at 256"),
    ]:
        (sentence,) = outside_measured_range(kernels, *sizes)
        assert words in sentence
    (sentence,) = outside_measured_range(COSTS.kernels(QWEN, 2), 1, 1, 1)
    assert "MoE layer was not measured" in sentence


def test_a_cost_file_comes_back_as_it_was_saved(tmp_path):
    save_costs(COSTS, tmp_path / "costs.json")
    loaded = load_costs(tmp_path / "costs.json")
    for name in ("model", "gpu", "provenance", "held_out"):
        assert getattr(loaded, name) == getattr(COSTS, name)
    jax.tree.map(np.testing.assert_array_equal, loaded.by_degree, COSTS.by_degree)


def first_kernels(document):
    return document["costs"]["by_degree"]["1"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=99), "format version 99"),
        (lambda document: document.pop("format"), "not a cost file"),
        (lambda document: document["costs"].pop("gpu"), "damaged"),
        (lambda document: document["costs"].update(model=None), "damaged"),
        (lambda document: first_kernels(document)["head"].update(kind="Path"), "damaged"),
        (lambda document: first_kernels(document)["head"]["knots"].reverse(), "damaged"),
        (lambda document: first_kernels(document)["attention"]["mixed"]["weights"].pop(), "damaged"),
        (lambda document: first_kernels(document)["layer"]["weights"].__setitem__(-1, None), "damaged"),
    ],
)
def test_a_newer_or_damaged_file_gets_one_line(tmp_path, damage, message):
    path = tmp_path / "costs.json"
    save_costs(COSTS, path)
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=message) as refusal:
        load_costs(path)
    assert str(path) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_missing_or_binary_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        load_costs(tmp_path / "costs.json")
    (tmp_path / "costs.json").write_bytes(b"\x80\x04\x95")
    with pytest.raises(InputError, match="not a cost file"):
        load_costs(tmp_path / "costs.json")


def test_using_costs_imports_nothing_that_only_fitting_needs():
    code = "import sys, jaxsim.step, jaxsim.cli.fit; print({'pandas', 'optax', 'yaml'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
