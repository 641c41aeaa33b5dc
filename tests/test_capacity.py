import json
import math

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxsim
from jaxsim import InputError, Slo
from jaxsim.cli import app
from jaxsim.serving.rate_search import sent_rate

pytestmark = pytest.mark.slow

MODEL, GPU = "Meta-Llama-3.1-8B", "rtxpro6000"
SHAPE = {"num_prompts": 2000, "input_len": 1024, "output_len": 256, "range_ratio": 0.8}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in (SHAPE | {"model": MODEL, "gpu": GPU}).items()]


@pytest.fixture(scope="module")
def deployment():
    return jaxsim.deploy(MODEL, GPU, max_num_seqs=64)


@pytest.fixture(scope="module")
def workload():
    return jaxsim.generate(**SHAPE, request_rate=1.0)


def test_the_limit_holds_at_the_capacity_and_breaks_above_it(deployment, workload):
    found = jaxsim.capacity(deployment, workload, p99_ttft_ms=5000, mean_tpot_ms=20)
    at, above = (jaxsim.simulate(deployment, workload.at_rate(found.rate_scale * x)).summary for x in (1, 1.01))
    assert found.limited_by == "mean_tpot_ms"
    assert at["mean_tpot_ms"] <= 20 < above["mean_tpot_ms"]
    assert found.summary["mean_tpot_ms"] == pytest.approx(at["mean_tpot_ms"])
    assert found.request_rate == pytest.approx(found.rate_scale)  # The load has one request a second.


def test_one_request_at_a_time_has_the_capacity_of_one_over_its_time(deployment, workload):
    alone = deployment.replace(max_num_seqs=1)
    result = jaxsim.simulate(alone, workload.at_rate(1e-3))
    found = jaxsim.capacity(alone, workload, mean_tpot_ms=1000)  # Which a finite trace meets at any rate.
    assert found.limited_by == "throughput"
    assert found.request_rate == pytest.approx(1 / float(np.mean(result.finish_s - result.scheduled_s)), rel=0.02)


def test_a_limit_below_the_idle_latency_leaves_no_capacity(deployment, workload):
    found = jaxsim.capacity(deployment, workload, mean_tpot_ms=1)
    idle = jaxsim.simulate(deployment, workload.at_rate(1e-3)).summary
    assert (found.request_rate, found.limited_by) == (0, "mean_tpot_ms")
    assert found.summary["mean_tpot_ms"] == pytest.approx(float(idle["mean_tpot_ms"]), rel=0.01)


def test_the_gradient_is_the_slope_of_the_exact_capacity(deployment, workload):
    def logs(dense, limit_ms):
        changed = deployment.replace(dense=dense * deployment.numbers["dense"])
        found = jaxsim.capacity(changed, workload, mean_tpot_ms=limit_ms)
        return jax.numpy.log(jax.numpy.array([found.request_rate, found.summary["output_throughput"]]))

    slopes = jax.jit(jax.jacrev(logs, (0, 1)))
    for limit_ms in 20.0, 1000.0:  # The latency binds, and then the throughput.
        by_dense, by_limit = slopes(1.0, limit_ms)
        dense_ends, limit_ends = (
            [logs(x, limit_ms) for x in (0.96, 1.04)],
            [logs(1.0, x * limit_ms) for x in (0.96, 1.04)],
        )
        exact = np.diff([dense_ends, limit_ends], axis=1)[:, 0] / 0.08
        np.testing.assert_allclose([by_dense, limit_ms * by_limit], exact, rtol=0.1)


def test_the_rate_does_not_depend_on_when_the_clock_started():
    for start_s in 0.5, 1e6:
        regular = jaxsim.make_workload(start_s + np.arange(100) / 2, [10] * 100, [10] * 100)
        assert sent_rate(regular) == pytest.approx(2)


@pytest.mark.parametrize(
    ("change", "limits", "message"),
    [
        (lambda load: load.closed_loop(8), {}, "closed loop"),
        (lambda _: jaxsim.generate(**SHAPE, request_rate=math.inf), {}, "all the requests arrive at once"),
        (lambda _: jaxsim.generate(2000, 8, 400, request_rate=1), {"max_num_seqs": 2048}, "too few to show a steady"),
        (lambda load: load, {"max_model_len": 1500}, "fail at any rate: .* too_long"),
    ],
)
def test_a_load_that_cannot_show_a_capacity_is_refused(deployment, workload, change, limits, message):
    with pytest.raises(InputError, match=f"(?i){message}"):
        jaxsim.capacity(deployment.replace(**limits), change(workload))


@pytest.mark.parametrize("limits", [{"p99_ttft": 5}, {"p99_ttft_ms": 0}, {"slo": Slo(1.0), "attainment": 90}])
def test_a_bad_limit_is_refused(deployment, workload, limits):
    with pytest.raises(InputError, match=r"p99_ttft_ms|attainment"):
        jaxsim.capacity(deployment, workload, **limits)


def test_the_fewest_replicas_keep_the_limit_and_one_fewer_does_not(deployment, workload):
    load = workload.at_rate(18)
    sized = jaxsim.fewest_gpus(deployment, load, mean_tpot_ms=20)
    enough, fewer = (jaxsim.deploy(MODEL, GPU, max_num_seqs=64, replicas=sized.replicas - less) for less in (0, 1))
    assert jaxsim.simulate(enough, load).summary["mean_tpot_ms"] <= 20
    assert jaxsim.simulate(fewer, load).summary["mean_tpot_ms"] > 20
    assert sized.upkeep() == enough.upkeep()
    with pytest.raises(InputError, match="No number of replicas"):
        jaxsim.fewest_gpus(deployment, load, mean_tpot_ms=1)


def test_the_command_gives_what_the_function_does(deployment, workload):
    def run(*flags):
        result = CliRunner().invoke(app, ["capacity", *FLAGS, "--max-num-seqs=64", "--json", *flags])
        return result.exit_code, json.loads(result.stdout)

    code, found = run("--limit", "mean_tpot_ms:20")
    assert (code, found["capacity"]) == (0, jaxsim.capacity(deployment, workload, mean_tpot_ms=20).request_rate)
    assert 19.8 < found["mean_tpot_ms"] <= 20
    code, found = run("--limit", "mean_tpot_ms:1")
    assert (code, found["capacity"], found["limited_by"]) == (1, 0, "mean_tpot_ms")
    code, found = run("--limit", "mean_tpot_ms:20", "--fewest-gpus", "--request-rate=18")
    assert found["gpus"] == jaxsim.fewest_gpus(deployment, workload.at_rate(18), mean_tpot_ms=20).gpus


def test_a_study_of_capacity_runs_each_design_at_its_own(deployment, workload):
    constraints = {"mean_tpot_ms": {"max": 20}}
    settings = {"model": MODEL, "gpu": GPU, "max_num_seqs": [4, 64], **SHAPE}
    answer = jaxsim.optimize(jaxsim.Study(**settings, maximize="capacity_per_gpu", constraints=constraints))
    exact = [jaxsim.capacity(deployment, workload, mean_tpot_ms=limit_ms).request_rate for limit_ms in (20, 22)]
    assert answer.best.variables == {"max_num_seqs": 64}
    assert (*answer.best.objectives, *answer.constraints[0].relaxed.objectives) == pytest.approx(
        list(map(float, exact))
    )
