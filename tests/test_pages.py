"""Each command's --report, down to the runs that leave little to plot."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsim
from jaxsim.cli import app
from jaxsim.report.sweep_plots import plot_effects, plot_trade_off
from jaxsim.search import Objective

pytestmark = [pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"), pytest.mark.slow]

SIMULATE = "simulate --model Meta-Llama-3.1-8B --gpu rtx4090 --input-len 300 --num-prompts"
TRAIN = "train --model Qwen3-30B-A3B --gpu h100 --gpus 64 --global-batch-size 64"


def page_of(arguments, tmp_path):
    path = tmp_path / "page.html"
    result = CliRunner().invoke(app, [*arguments, "--json", "--report", str(path)], catch_exceptions=False)
    return json.loads(result.stdout), path.read_text()


@pytest.mark.parametrize(
    ("arguments", "plots", "key", "number_format"),
    [
        (f"{SIMULATE} 100 --output-len 20 --request-rate 8 --goodput ttft:90", 3, "p99_ttft_ms", ",.2f"),
        (f"{SIMULATE} 1 --output-len 1", 3, "mean_e2el_ms", ",.2f"),
        (f"{SIMULATE} 100 --output-len 20 --max-model-len 100", 0, "failed", ","),
        ("step --model Qwen3-30B-A3B --gpu h100 --decodes 8 --context 100", 1, "step_ms", ",.2f"),
        ("network --gpus 8", 1, "cost_saved_percent", ".1f"),
        (f"{TRAIN} -tp 1 -cp 1 -pp 4 -ep 2", 3, "iteration_s", ",.3f"),  # Fewer expert ranks than copies in a domain.
    ],
)
def test_a_page_has_its_plots_and_the_numbers_of_the_json(arguments, plots, key, number_format, tmp_path):
    summary, page = page_of(arguments.split(), tmp_path)
    assert page.count("<svg") == plots
    assert format(summary[key], number_format) in page
    assert not re.search(r">[^<]*\bnan\b", page)


def test_a_name_from_a_users_file_stays_text(tmp_path):
    sheet = tmp_path / "gpu.toml"
    sheet.write_text('name = "<img src=x> $a^{$"\nmemory = "80GB"\nmemory_bandwidth = "3TB/s"\nbf16_tflops = 900\n')
    _, page = page_of(["step", "--model", "Meta-Llama-3.1-8B", "--gpu", str(sheet), "--prefill-tokens", "64"], tmp_path)
    assert "&lt;img src=x&gt; $a^{$" in page
    assert "<img" not in page


@pytest.mark.parametrize("flag", ["--report", "--perfetto"])
def test_an_output_never_replaces_an_input(flag, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,10,10\n")
    arguments = ["simulate", "--model", "Meta-Llama-3.1-8B", "--gpu", "rtx4090", "--trace", trace, flag, trace]
    with pytest.raises(jaxsim.InputError, match="would be overwritten"):
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


DESIGNS = pd.DataFrame(
    {
        "gpu": ["a", "a", "b", "b", "b"],
        "usd": [1.0, 2, 3, 4, np.nan],
        "speed": [5.0, 4, 9, 8, np.nan],
        "feasible": [True, True, False, True, False],
        "reason": ["", "", "", "", "does not fit"],
    }
)


def test_a_sweeps_front_holds_the_feasible_designs_that_none_beats():
    (axes,) = plot_trade_off(DESIGNS, Objective("usd", False), Objective("speed", True)).axes
    drawn = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert drawn == {"Pareto front": [[1, 5], [4, 8]], "other designs": [[2, 4]], "breaks a constraint": [[3, 9]]}


def test_a_variables_effect_is_its_best_feasible_design():
    (axes,) = plot_effects(DESIGNS, Objective("speed", True), {"gpu": str}).axes
    assert {line.get_label(): list(line.get_ydata()) for line in axes.lines} == {
        "median": [4.5, 8.5],
        "best feasible": [5, 8],
    }
