"""Training against the Rail-only paper, as reconstructed, and against measured runs."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import training_accuracy

import jaxsim
from jaxsim.fit.calibration.solver import fit_terms
from jaxsim.fit.calibration.training_model import TERMS, TimeShares
from jaxsim.fit.prediction import predict, set_up_all
from jaxsim.fit.readers import read_observations
from jaxsim.fit.training import refit
from jaxsim.training import Layout, iteration, training_job
from jaxsim.training.layout import SELECTIVE
from jaxsim.training.scale import TRAINING_SCALE_FILE

pytestmark = pytest.mark.slow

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
    model = TimeShares(shares / (shares @ planted)[:, None], fixed=np.zeros(200))
    assert np.exp(fit_terms(TERMS, model).changes) == pytest.approx(planted, rel=2e-3)


def test_measured_runs_are_predicted_with_their_model_left_out(shared_data):
    runs = read_observations(shared_data / "training" / "measured_runs.csv")
    assert [run.settings["preset"] for run in runs] == ["megatron-2022"] * 8 + ["megatron-2021"] * 10
    setups = set_up_all(runs)
    for errors in (training_accuracy.held_out_percent(runs), training_accuracy.errors_percent(predict(setups))):
        means = training_accuracy.means_percent(runs, errors)
        assert all(means[group] <= target for group, target in training_accuracy.TARGET_PERCENT.items()), means
    assert all(iteration(setup.job, setup.layout).fits for setup in setups)


def test_the_shipped_ratios_are_within_1_percent_of_a_refit_and_a_validation_says_which_runs_it_saw(
    shared_data, tmp_path
):
    table = shared_data / "training" / "measured_runs.csv"
    refit(table, tmp_path / "scale.json")
    refitted, shipped = (json.loads(path.read_text()) for path in (tmp_path / "scale.json", TRAINING_SCALE_FILE))
    assert refitted["runs"] == shipped["runs"] and refitted["scale"] == pytest.approx(shipped["scale"], rel=0.01)
    assert "fitted to 8 of these 18 runs" in jaxsim.validate(table).notes[0]
    assert not jaxsim.validate(read_observations(table)[8:]).notes
