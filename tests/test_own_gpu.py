"""A GPU that is not built in has only the figures that its user gave, and one pack wherever it is used."""

import dataclasses
import json

import numpy as np
import pytest
from synthetic_frontier import nccl_log
from typer.testing import CliRunner

import jaxsim
from jaxsim.cli import app
from jaxsim.costs import builtin_costs
from jaxsim.costs.pack import load_pack
from jaxsim.fit import fit_profile
from jaxsim.specs import load_gpu, load_model
from jaxsim.topology import collective_s, make_fabric, strided_group

pytestmark = pytest.mark.slow

LLAMA = "Meta-Llama-3.1-8B"
LOAD = {"num_prompts": 50, "input_len": 300, "output_len": 20, "request_rate": 8}


@pytest.fixture
def sheet(tmp_path):
    figures = 'memory = "80GiB"\nbf16_tflops = 900\nmemory_bandwidth = "3TB/s"\nhb_bandwidth = "400GB/s"'
    (tmp_path / "mine.toml").write_text(figures)
    return tmp_path / "mine.toml"


def simulated(sheet, more=""):
    load = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in LOAD.items())
    return (
        CliRunner().invoke(app, f"simulate --model {LLAMA} --gpu {sheet} {load} {more}", catch_exceptions=False).stdout
    )


def test_without_a_price_there_are_no_dollars(sheet):
    printed = json.loads(simulated(sheet, "--json"))
    assert [printed[name] for name in ("usd_per_hour", "usd_per_million_tokens", "power_w")] == [None] * 3
    assert "$" not in simulated(sheet)
    priced = json.loads(simulated(sheet, "--json --gpu-usd-per-hour 3"))
    assert priced["usd_per_hour"] - priced["network_usd_per_hour"] == pytest.approx(3)


def test_a_study_that_needs_dollars_asks_for_the_price(sheet):
    study = {"model": LLAMA, "gpu": ["h100", str(sheet)], **LOAD}
    with pytest.raises(jaxsim.InputError, match=r"usd_per_hour needs .* mine .*gpu-usd-per-hour"):
        jaxsim.optimize(jaxsim.Study(**study, minimize="usd_per_hour"))
    assert jaxsim.sweep(jaxsim.Study(**study)).usd_per_hour.isna().tolist() == [False, True]


def all_reduce_s(fabric):
    return float(collective_s(fabric, "all_reduce", 2.0**26, strided_group(4, 1, 8)))


def test_serving_training_and_the_fabric_take_the_same_pack(sheet):
    gpu = load_gpu(sheet)
    fabrics = jaxsim.deploy(LLAMA, gpu).fabric, jaxsim.training_job(LLAMA, gpu, 8, 8).fabric, make_fabric(gpu, 8)
    assert len(set(map(all_reduce_s, fabrics))) == 1


def test_training_uses_a_cost_files_collectives():
    costs = builtin_costs(load_model(LLAMA), load_gpu("h100"))
    pack = load_pack("h100")
    ring = pack.collectives["all_reduce"]
    slower = dataclasses.replace(ring, measured_hops=100 * ring.measured_hops)
    pack = dataclasses.replace(pack, collectives=pack.collectives | {"all_reduce": slower})
    job = jaxsim.training_job(LLAMA, None, 8, 8, costs=dataclasses.replace(costs, pack=pack))
    assert all_reduce_s(job.fabric) == pytest.approx(pack.collective_s("all_reduce", 2.0**26, 4), rel=1e-6)
    assert all_reduce_s(job.fabric) > 2 * all_reduce_s(make_fabric("h100", 8))


def test_collectives_fitted_on_it_are_saved_beside_the_median_of_the_packs(sheet, tmp_path):
    (tmp_path / "nccl.log").write_text(nccl_log(lambda size: size / 1e5, 2 ** np.arange(25, 32), device="Mine"))
    jaxsim.save_costs(fit_profile(tmp_path / "nccl.log", gpu=sheet), tmp_path / "costs.json")
    fitted, plain = jaxsim.deploy(LLAMA, costs=tmp_path / "costs.json"), jaxsim.deploy(LLAMA, sheet)
    assert all_reduce_s(fitted.fabric) == pytest.approx(2**26 / 1e11, rel=0.01)
    assert fitted.breakdown(prefill_tokens=2000) == plain.breakdown(prefill_tokens=2000)
