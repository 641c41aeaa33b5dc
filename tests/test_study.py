import math
import re
from pathlib import Path

import numpy as np
import pytest
import typer

from jaxsim import InputError, Range, Study, read_study
from jaxsim.cli import app
from jaxsim.search import Bound, Choices, Objective
from jaxsim.search.designs import Designs
from jaxsim.search.settings import SETTINGS, canonical

STORED = Path(__file__).parent / "stored"
SERVING = 'model = "Qwen3-8B"\ngpu = "h100"\n'
TRAINING = SERVING + "gpus = 8\nglobal-batch-size = 8\n"


def study_of(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    return read_study(tmp_path / "study.toml")


def grid(**variables):
    designs = Designs(Study(model="Qwen3-8B", **variables).variables)
    return {name: values.tolist() for name, values in designs.between(0, designs.count).items()}


def test_a_stored_study_of_version_1_opens_whole():
    study = read_study(STORED / "study_v1.toml")
    assert study.kind == "serving"
    assert study.fixed == {"model": "Qwen3-8B", "trace": "trace.csv", "goodput": "ttft:500,tpot:50", "hb_latency": 2e-6}
    assert study.variables == {
        "gpu": Choices(("h100", "sheets/mine.toml")),
        "tensor_parallel_size": Choices((1, 2)),
        "max_num_seqs": Range(64, 256, step=64, integer=True),
        "hb_bandwidth": Range(12.5e9, 450e9, True, 3),
        "prefill_max_num_batched_tokens": Choices((4096, 8192)),
    }
    assert study.objectives == (Objective("request_goodput", True), Objective("mean_tpot_ms", False))
    assert study.constraints == {"p99_ttft_ms": Bound(max=500), "slo_attainment": Bound(0.9, 1)}
    settings = study.settings({"gpu": "sheets/mine.toml"})
    assert (settings["trace"], settings["gpu"]) == (STORED / "trace.csv", STORED / "sheets" / "mine.toml")
    assert (settings["gpu_power_w"], study.settings({"gpu": "h100"})["gpu_power_w"]) == (900, 650)


@pytest.mark.parametrize(("command", "kind"), [("simulate", "serving"), ("train", "training")])
def test_every_flag_that_describes_a_design_is_a_setting(command, kind):
    group = typer.main.get_command(app)
    parameters = group.resolve_command(typer.Context(group), [command])[1].params
    spellings = [name for each in parameters if getattr(each, "rich_help_panel", "") != "Results" for name in each.opts]
    assert len(spellings) > 25
    assert [name for name in spellings if canonical(name, kind) not in SETTINGS[kind]] == []


def test_python_and_toml_in_any_spelling_give_one_study(tmp_path):
    text = TRAINING + 'TP = [1, 2]\n"--hb-bandwidth" = "800Gb/s"\n[variables]\nhb_domain_size = { min = 2, max = 8 }\n'
    python = Study(
        model="Qwen3-8B",
        gpu="h100",
        gpus=np.int64(8),
        global_batch_size=8.0,
        tensor_parallel_size=range(1, 3),
        hb_bandwidth=100e9,
        hb_domain_size=Range(2, 8),
        radix=None,
    )
    assert repr(study_of(tmp_path, text)) == repr(python)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SERVING + "version = 2", "format version 2"),
        (SERVING + 'version = "1"', "Write version = 1"),
        (SERVING + "tensor-paralel-size = 2", "Did you mean tensor-parallel-size?"),
        (SERVING + "zero-stage = 1", "global-batch-size"),
        (TRAINING + "max-num-seqs = 8", "not a setting of a training study"),
        (SERVING + "no-async-scheduling = true", "async-scheduling = false"),
        (SERVING + "tp = 2\ntensor_parallel_size = 2", "given twice"),
        (SERVING + "tp = 2.5", "a whole number"),
        (SERVING + "tp = true", "a whole number"),
        (SERVING + "tp = []", "one choice or more"),
        (SERVING + "rate-scale = nan", "a number"),
        (SERVING + 'enforce-eager = "false"', "true or false"),
        (SERVING + "hb-bandwidth = [450, 900]", "with its unit"),
        (SERVING + 'hb-bandwidth = "450"', "not a bandwidth"),
        (SERVING + "rate-scale = { min = 2, max = 1 }", "min must be below max"),
        (SERVING + "rate-scale = { min = 0, max = 1, log = true }", "above 0"),
        (SERVING + "rate-scale = { min = 1, max = 2, num = 5 }", "may have log, points and step"),
        (SERVING + "rate-scale = { min = 1, max = 2, step = 0 }", "step must be above 0"),
        (SERVING + "rate-scale = { min = 1, max = 2, points = 1 }", "points must be"),
        (SERVING + "rate-scale = { min = 1, max = 2, log = 1 }", "log must be true or false"),
        (SERVING + "rate-scale = { low = 1, high = 2 }", "A range needs min and max"),
        (SERVING + 'quantization = { min = "a", max = "b" }', "no range"),
        (SERVING + "watts = { h200 = 700 }", "each GPU of the study: h100"),
        (SERVING + 'goodput = "ttft:0"', "positive"),
        (SERVING + "[constraints]\np99_ttft_ms = 500", "its min, its max or both"),
        (SERVING + "[constraints]\nmfu = { min = 2, max = 1 }", "min at most its max"),
        (SERVING + 'maximize = ["a", "b", "c"]', "two for a Pareto front"),
        ('gpu = "h100"', "needs model"),
        ("model = Qwen3-8B", "not TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=f"study.toml.*{re.escape(message)}"):
        study_of(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "span", "values"),
    [
        ("max_num_seqs", Range(3, 6), [3, 4, 5, 6]),
        ("max_num_seqs", Range(8, 30, step=8), [8, 16, 24]),
        ("max_num_seqs", Range(16, 1024, log=True, points=4), [16, 64, 256, 1024]),
        ("max_num_seqs", Range(1, 3, points=9), [1, 2, 3]),
        ("rate_scale", Range(0.1, 0.7, step=0.2), [0.1, 0.3, 0.5, 0.7]),
        ("rate_scale", Range(1, 2, points=3), [1, 1.5, 2]),
        ("hb_bandwidth", Range("100GB/s", "1600GB/s", log=True, points=5), [1e11, 2e11, 4e11, 8e11, 16e11]),
        ("request_rate", [1, math.inf, 1.0], [1, math.inf]),
    ],
)
def test_a_variable_has_the_values_one_would_write(name, span, values):
    assert grid(**{name: span}) == {name: values}


def test_a_grid_has_every_combination_with_the_last_variable_fastest():
    assert grid(gpu=["a", "b"], seed=[1, 2, 3]) == {"gpu": [*"aaabbb"], "seed": [1, 2, 3] * 2}


def test_samples_are_uniform_in_their_scale_and_do_not_depend_on_the_chunks():
    study = Study(
        model="m", gpu=["a", "b"], rate_scale=Range(1, 100, log=True), seed=Range(1, 4), burstiness=Range(0, 2)
    )
    designs = Designs(study.variables, 20_000, seed=1)
    whole = designs.between(0, 20_000)
    assert np.quantile(whole["rate_scale"], [0, 0.5, 1]) == pytest.approx([1, 10, 100], rel=0.05)
    assert np.bincount(whole["seed"]) == pytest.approx([0, 5000, 5000, 5000, 5000], rel=0.05)
    assert np.mean(whole["gpu"] == "a") == pytest.approx(0.5, abs=0.02)
    assert abs(np.corrcoef(whole["seed"], whole["burstiness"])[0, 1]) < 0.03
    for name, values in designs.between(777, 790).items():
        assert values.tolist() == whole[name][777:790].tolist()
    assert Designs(study.variables, 20_000, seed=2).between(0, 1)["rate_scale"] != whole["rate_scale"][0]


def test_samples_of_a_grid_are_distinct():
    variables = Study(model="m", seed=Range(0, 9), max_num_seqs=Range(1, 10)).variables
    drawn = Designs(variables, 90).between(0, 90)
    assert len(set(zip(*drawn.values(), strict=True))) == 90
    assert Designs(variables, 500).count == 100


def test_a_grid_that_is_too_large_or_endless_is_refused_without_being_made():
    with pytest.raises(InputError, match="up to 10,000,000"):
        grid(seed=Range(0, 2**60), max_num_seqs=Range(1, 2**40))
    with pytest.raises(InputError, match=r"rate-scale\. Add points"):
        grid(rate_scale=Range(1, 2))
