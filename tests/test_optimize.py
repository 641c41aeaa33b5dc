import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from search_quality import CachedEvaluator, gaps_to_optimum
from typer.testing import CliRunner

import jaxsim
from jaxsim import InputError, Study
from jaxsim.cli import app
from jaxsim.search import Evaluator
from jaxsim.search.optimizer.goal import goal_of
from jaxsim.search.optimizer.relaxations import relaxation_of
from jaxsim.search.optimizer.space import space_of
from jaxsim.search.optimizer.trials import Trials

pytestmark = pytest.mark.slow

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.toml"))
CHAT = {"model": "Meta-Llama-3.1-8B", "num_prompts": 200, "input_len": 600, "output_len": 100, "range_ratio": 0.5}
JOB = {"model": "GPT-22B", "gpu": "h100", "gpus": 64, "global_batch_size": 64, "context_parallel_size": 1}
LINKS = {"hb_bandwidth": {"min": "20GB/s", "max": "900GB/s"}, "nic_bandwidth": {"min": "20Gb/s", "max": "800Gb/s"}}
BUDGET = {"minimize": "iteration_s", "constraints": {"network_cost_usd": {"max": 150e3}}}
TRAINING = """
model = "GPT-22B"
gpu = "h100"
gpus = 64
global-batch-size = 64
context-parallel-size = 1
hb-domain-size = [3, 4, 8, 16]
nic-bandwidth = ["100Gb/s", "400Gb/s"]
"""


class Formula(Evaluator):
    """With x and y for the two bandwidths in GB/s, time = 4 / x + 1 / y and cost = x + y, or twice that on an H200.

    Within a cost of c the least time is 9 / c, at x = 2 y. A tensor-parallel size of 4 cannot be built.
    """

    def __init__(self, **goal):
        links = dict.fromkeys(LINKS, jaxsim.Range("1GB/s", "1000GB/s"))
        super().__init__(Study(**CHAT, **links, gpu=["h200", "h100"], tensor_parallel_size=[1, 2, 4], **goal))

    def rows(self, designs):
        return list(map(self.row, designs))

    def row(self, design):
        if design["tensor_parallel_size"] == 4:
            return design | {"feasible": False, "reason": "It does not fit."}
        x, y = (design[name] / 1e9 for name in LINKS)
        metrics = {"time": 4 / x + 1 / y, "cost": (x + y) * (1 + (design["gpu"] == "h200"))}
        feasible = all(bound.min <= metrics[name] <= bound.max for name, bound in self.study.constraints.items())
        return design | metrics | {"feasible": feasible, "reason": ""}


def searched(formula, **settings):
    return jaxsim.optimize(formula, gradients=False, **settings)  # The engine's are not the formula's.


def test_the_optimum_and_the_worth_of_a_constraint_are_those_of_the_formula():
    answer = searched(Formula(minimize="time", constraints={"cost": {"max": 90}, "time": {"max": 50}}))
    budget, loose = answer.constraints
    assert answer.best.objectives[0] == pytest.approx(9 / 90, rel=0.01)
    assert (answer.best.variables["gpu"], budget.holds, budget.binds, loose.binds) == ("h100", True, True, False)
    assert (budget.relaxed_limit, budget.relaxed.objectives[0]) == pytest.approx((99, 9 / 99), rel=0.01)
    assert all(each.metrics["cost"] <= 90 and each.objectives >= answer.best.objectives for each in answer.runners_up)
    assert not answer.history.duplicated(list(answer.best.variables)).any()
    assert any("It does not fit." in note for note in answer.notes)


def test_an_objective_may_be_any_function_of_either_sign():
    answer = searched(Formula(maximize=lambda design: -design["cost"] - 100 * design["time"]))
    assert answer.best.objectives[0] == pytest.approx(-2 * math.sqrt(900), rel=0.01)
    with pytest.raises(InputError, match="one number"):
        searched(Formula(maximize=lambda design: design["gpu"]))


def test_an_infeasible_study_tells_how_near_it_came():
    answer = searched(Formula(minimize="cost", constraints={"time": {"max": 0.001}}))
    (limit,) = answer.constraints
    assert (answer.feasible, limit.holds, answer.commands, answer.runners_up) == (False, False, [], [])
    assert limit.value == limit.relaxed_limit == pytest.approx(0.005, rel=0.01)


def test_the_front_follows_the_formula_from_end_to_end():
    answer = searched(Formula(minimize=["time", "cost"], constraints={"cost": {"min": 10, "max": 300}}), patience=24)
    times, costs = np.array([each.objectives for each in answer.front]).T
    assert (np.diff(times) > 0).all() and (np.diff(costs) < 0).all()
    assert (costs[0], costs[-1]) == pytest.approx((300, 10), rel=0.02)
    assert np.median(times * costs) == pytest.approx(9, rel=0.02)
    assert max(-np.diff(np.log(costs))) < 0.5
    assert "Pareto front" in jaxsim.report.search_report(answer).figures()


def test_a_search_repeats_and_keeps_to_its_limit():
    first, second = (searched(Formula(minimize="time"), seed=3, max_designs=20) for _ in range(2))
    assert first.history.equals(second.history) and len(first.history) == 20
    assert "cut short" in first.notes[0]


def test_the_front_of_a_table_is_what_no_feasible_row_beats():
    table = pd.DataFrame(np.random.default_rng(0).integers(30, size=(200, 2)), columns=["a", "b"]).drop_duplicates()
    table["feasible"] = table.a < table.b
    rows = list(table[table.feasible].itertuples())
    unbeaten = {x.Index for x in rows if not any(y.a >= x.a and y.b <= x.b and y != x for y in rows)}
    assert set(jaxsim.pareto_front(table, maximize="a", minimize="b").index) == unbeaten


SEARCHED = {
    "serving": Study(
        **CHAT,
        gpu="rtxpro6000",
        tensor_parallel_size=[1, 2],
        request_rate=[4, 6, 8, 12, 16, 24, 32],
        max_num_seqs=[4, 8, 16, 32, 64],
        max_num_batched_tokens=[256, 512, 1024, 2048],
        goodput="ttft:150 tpot:20",
        maximize="goodput_per_usd",
        constraints={"slo_attainment": {"min": 0.9}},
    ),
    "training": Study(
        **JOB,
        **{name: span | {"step": span["min"], "max": f"{8 * 20}{span['min'][2:]}"} for name, span in LINKS.items()},
        hb_domain_size={"min": 2, "max": 32},
        minimize="iteration_s",
        constraints={"network_cost_usd": {"max": 40e3}},
    ),
}


@pytest.mark.parametrize("kind", SEARCHED)
def test_a_search_finds_the_exhaustive_optimum_in_a_part_of_the_designs(kind):
    optimum, answers, gaps = gaps_to_optimum(CachedEvaluator(SEARCHED[kind]), seeds=2)
    assert max(gaps) <= 0.01
    assert all(each.best.metrics["feasible"] and len(each.history) < len(optimum.history) / 2 for each in answers)


def test_gradients_find_the_best_links_at_once_and_the_answer_is_what_train_gives():
    study = Study(**JOB, **LINKS, hb_domain_size=16, **BUDGET)
    answer = jaxsim.optimize(study, max_designs=7)  # Four of them are drawn at random.
    assert answer.best.objectives == pytest.approx(jaxsim.optimize(study, gradients=False).best.objectives, rel=0.01)
    ranking = jaxsim.train("GPT-22B", "h100", 64, 64, cp=1, hb_domain_size=16, **answer.best.variables)
    assert answer.best.objectives[0] == pytest.approx(ranking.time_s)


def test_the_relaxation_has_the_exact_value_and_its_own_slope():
    study = Study(**JOB, **LINKS, hb_domain_size=16, **BUDGET)
    trials = Trials(Evaluator(study), space_of(study))
    point = np.array(trials.space.shape) // 2
    trials.evaluate(point[None])
    relaxation = relaxation_of(trials, None)
    points = np.resize(point + np.array([[0, 0], [-10, 0], [10, 0]]), (relaxation.lanes, 2))
    values, slopes = relaxation.around(0)(points)
    for metric in "iteration_s", "tokens_per_s", "mfu", "hfu", "network_cost_usd":
        secant = np.diff(values[metric][1:3]) / np.diff(trials.space.axes[0].numbers[points[1:3, 0]])
        assert values[metric][0] == pytest.approx(trials.rows[0][metric])
        assert slopes[metric][0, 0] == pytest.approx(secant[0], rel=0.02, abs=0)


def command(tmp_path, text, *flags):
    (tmp_path / "study.toml").write_text(TRAINING + text)
    return CliRunner().invoke(app, ["optimize", str(tmp_path / "study.toml"), *map(str, flags)])


def test_the_command_gives_the_best_row_of_the_sweep(tmp_path):
    text = 'minimize = "iteration_s"\n[constraints]\nnetwork_cost_usd = { max = 250e3 }'
    result = command(tmp_path, text, "--json", "-o", tmp_path / "tried.csv", "--report", tmp_path / "page.html")
    summary, table = json.loads(result.stdout), jaxsim.sweep(tmp_path / "study.toml")
    assert summary["best"]["objectives"]["iteration_s"] == table[table.feasible].iteration_s.min()
    assert (result.exit_code, summary["exhaustive"], summary["constraints"][0]["binds"]) == (0, True, True)
    assert len(jaxsim.read_sweep(tmp_path / "tried.csv")) == len(table)
    page = (tmp_path / "page.html").read_text()
    assert "--tensor-model-parallel-size" in page
    assert "within its max of 250,000. That limit rules out a better design" in page


def test_the_command_fails_on_an_infeasible_study_and_names_the_constraint(tmp_path):
    result = command(tmp_path, 'minimize = "iteration_s"\n[constraints]\nmfu = { min = 0.99 }')
    assert result.exit_code == 1
    assert "FAILS: mfu" in result.stdout and "would make the study feasible" in result.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no objective"),
        ('minimize = "iteration"', "Did you mean iteration_s"),
        ('minimize = "iteration_s"\ntensor-parallel-size = 7', "No design of the study can run"),
    ],
)
def test_a_study_that_cannot_be_searched_is_refused(tmp_path, text, message):
    error = command(tmp_path, text).exception
    assert isinstance(error, InputError) and message in str(error)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_has_a_goal_and_its_last_design_can_be_built(path):
    study = jaxsim.read_study(path)
    space = space_of(study)
    assert goal_of(study).limits
    assert Evaluator(study).build(space.design([size - 1 for size in space.shape]))[0].gpus > 1


def test_a_trace_takes_the_place_of_generated_traffic(tmp_path):
    (tmp_path / "trace.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,5,6\n4,7,8\n")
    study = Study(**CHAT, gpu="h100", request_rate=3, rate_scale=2).with_trace(tmp_path / "trace.csv")
    assert Evaluator(study).build({}).workload.arrival_s.tolist() == [0, 2]
