"""Training against the Rail-only paper, as reconstructed, and against measured runs."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import training_accuracy

from jaxsim.fit.training import fit_scale
from jaxsim.fit.training_table import read_runs
from jaxsim.training import Layout, iteration, training_job
from jaxsim.training.layout import SELECTIVE
from jaxsim.training.scale import builtin_scale

paper = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "rail_only_paper.py")))


def test_the_preset_gives_the_closed_form_for_gpt_1t_on_512_a100s():
    job = training_job("GPT-1T", "a100", 512, 512, preset="rail-only-paper")
    result = iteration(job, Layout(tp=8, pp=64, recompute=SELECTIVE, sequence_parallel=1))
    parts = result.breakdown_s
    compute_s = parts.linear + parts.attention + parts.recompute + parts.head
    expected_s = (7.443, 0.066, 60.486, 2.505, 0.537)
    assert (parts.bubble, parts.bubble_pp, compute_s, parts.tp, parts.pp) == pytest.approx(expected_s, abs=5e-4)
    assert result.time_s == pytest.approx(71.04, abs=5e-3)
    # Korthikanti et al. report these for a time of 71.49 s.
    assert np.array([result.mfu, result.hfu]) * result.time_s / 71.49 == pytest.approx([0.563, 0.570], abs=2.5e-3)


@pytest.mark.parametrize(
    ("domain", "time_s"), [(1, 3.69245), (8, 2.02218), (32, 1.76709), (256, 1.64475), (65536, 1.59504)]
)
def test_the_search_finds_the_closed_forms_optimum(domain, time_s):
    # The closed form counts biases, and splits the norms' weights: 1 part in 100,000.
    assert paper.best_s(domain) == pytest.approx(time_s, rel=1e-5)


def test_the_seven_sensitivities_are_within_3_points_of_the_papers():
    assert paper.sensitivities() == pytest.approx(paper.PAPER, abs=3)


@pytest.mark.parametrize("model", paper.MEGATRON_RUNS)
def test_tp_carries_most_bytes_and_most_pairs_are_idle(model):
    traffic = paper.megatron_traffic(model)
    assert traffic.shares()["tp"] > 0.75 and traffic.idle_share() > 0.99


def test_the_fit_recovers_planted_ratios():
    planted, shares = np.array([1.2, 0.9, 1.5, 1.1]), np.random.default_rng(0).uniform(size=(200, 4))
    assert fit_scale(shares / (shares @ planted)[:, None]) == pytest.approx(planted, rel=2e-3)


def test_measured_runs_are_predicted_with_their_model_left_out(shared_data):
    runs = read_runs(shared_data / "training" / "measured_runs.csv")
    built_in = training_accuracy.errors_percent(runs, [run.predicted_s(builtin_scale()) for run in runs])
    for errors in (training_accuracy.held_out_percent(runs), built_in):
        means = training_accuracy.means_percent(runs, errors)
        assert all(means[group] <= target for group, target in training_accuracy.TARGET_PERCENT.items()), means
    assert all(iteration(run.job, run.layout).fits for run in runs)
