"""`simulate` under a user's own `jit`, `vmap`, `grad` and `jacfwd`."""

import dataclasses
import importlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim
from jaxsim.costs.calibration import REGIME_FIELDS

pytestmark = pytest.mark.slow

WORKLOAD = jaxsim.generate(400, 600, 120, 12.0, range_ratio=0.9, prefix_len=200, num_prefixes=5)


@pytest.fixture(scope="module")
def deployment():
    return jaxsim.deploy("Meta-Llama-3.1-8B", "rtxpro6000", tensor_parallel_size=2, num_gpu_blocks_override=900)


@pytest.fixture(params=["one after another", "in lockstep"])
def batching(request, monkeypatch):
    """Accelerators run a batch in lockstep; the CPU can too."""
    if request.param == "in lockstep":
        monkeypatch.setattr(importlib.import_module("jaxsim.event_loop.launch"), "batches_in_lockstep", lambda: True)
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)


def test_vmap_over_limits_rates_and_bandwidths_gives_each_run(deployment, batching):
    def run(seqs, budget, blocks, rate, bandwidth):
        changed = deployment.replace(
            max_num_seqs=seqs, max_num_batched_tokens=budget, num_gpu_blocks=blocks, hb_bandwidth=bandwidth
        )
        return jaxsim.simulate(changed, WORKLOAD.at_rate(rate))

    designs = [(256, 2048, 900, 1.0, 64e9), (3, 100, 5000, 0.2, 8e9), (64, 8192, 90, 3.0, 450e9)]
    batch = jax.vmap(run)(*map(jnp.array, zip(*designs, strict=True)))
    assert batch.summary["preemptions"][0] > 0
    assert batch.summary["failed"][2] > 0
    for index, design in enumerate(designs):
        for batched, alone in zip(jax.tree.leaves(batch), jax.tree.leaves(run(*design)), strict=True):
            np.testing.assert_allclose(batched[index], alone, rtol=1e-9)


def test_a_design_that_vllm_would_refuse_fails_its_requests_under_vmap(deployment):
    def run(seqs):
        return jaxsim.simulate(deployment.replace(max_num_seqs=seqs), WORKLOAD).failure

    failure = jax.vmap(run)(jnp.array([0, 16, 10_000]))
    assert [set(row.tolist()) for row in failure] == [
        {jaxsim.Failure.INVALID_SETTINGS},
        {0},
        {jaxsim.Failure.INVALID_SETTINGS},
    ]


def test_a_traced_rate_that_is_not_positive_fails_its_requests(deployment):
    summary = jax.vmap(lambda rate: jaxsim.simulate(deployment, WORKLOAD.at_rate(rate)).summary)(
        jnp.array([-1, 0, 1.0])
    )
    assert summary["completed"].tolist() == [0, 0, len(WORKLOAD)]
    assert summary.pop("usd_per_million_tokens")[0] == summary.pop("joules_per_million_tokens")[0] == np.inf
    assert np.isfinite(list(summary.values())).all()


def test_jit_works_when_everything_is_a_constant(deployment):
    expected = jaxsim.simulate(deployment, WORKLOAD).summary["mean_ttft_ms"]
    assert jax.jit(lambda: jaxsim.simulate(deployment, WORKLOAD).summary["mean_ttft_ms"])() == pytest.approx(
        float(expected)
    )


def test_other_settings_and_lengths_do_not_recompile_the_engine(deployment, caplog):
    jaxsim.simulate(deployment, WORKLOAD)
    other = jaxsim.deploy("Qwen3-30B-A3B", "rtxpro6000", max_num_seqs=7, enforce_eager=True)
    with jax.log_compiles():
        jaxsim.simulate(other, WORKLOAD.head(333).at_rate(2).closed_loop(5))
    compiled = re.findall(r"Compiling jit\((\w+)\)", caplog.text)
    assert "result_of" in compiled  # Which only cuts the padding off.
    assert not [name for name in compiled if "outcome" in name]


def test_forward_and_reverse_modes_agree_also_under_vmap(deployment, batching):
    def objective(inputs):
        rate, bandwidth_scale, dense, limit_s = inputs
        changed = deployment.replace(hb_bandwidth=64e9 * bandwidth_scale, dense=dense)
        result = jaxsim.simulate(changed, WORKLOAD.at_rate(rate), jaxsim.Slo(ttft_s=limit_s))
        names = "mean_ttft_ms", "p99_tpot_ms", "p90_itl_ms", "std_e2el_ms", "request_goodput"
        return sum(jnp.log(result.summary[name]) for name in names) + jnp.mean(jnp.sqrt(result.e2el_s))

    points = jnp.array([[1.0, 1.0, 1.0, 0.2], [0.5, 0.3, 1.2, 0.1]])
    reverse = jax.jit(jax.grad(lambda points: jnp.sum(jax.vmap(objective)(points))))(points)
    forward = jax.jit(jax.jacfwd(objective))
    assert np.all(np.abs(reverse) > 1e-3)
    np.testing.assert_allclose(reverse, [forward(point) for point in points], rtol=1e-8)


def test_the_gradient_reaches_every_kernel_and_obeys_eulers_identity(deployment):
    """Slowing the kernels, the link and the arrivals alike only changes the unit of time."""

    def mean_e2el_ms(inputs):
        return jaxsim.simulate(inputs[0], dataclasses.replace(WORKLOAD, arrival_s=inputs[1])).summary["mean_e2el_ms"]

    value, (by, by_arrival) = eqx.filter_value_and_grad(mean_e2el_ms)((deployment, jnp.asarray(WORKLOAD.arrival_s)))
    assert all(np.isfinite(leaf).all() and np.any(leaf != 0) for leaf in jax.tree.leaves(by.kernels))
    assert by.fabric.hb.bandwidth_bytes_per_s < 0 < by.fabric.hb.latency_s
    terms = vars(jax.tree.map(jnp.multiply, by.calibration, deployment.calibration))
    by_calibration = sum(
        term for name, term in terms.items() if name not in REGIME_FIELDS
    )  # Those are parts of others.
    assert by_calibration + by_arrival @ WORKLOAD.arrival_s == pytest.approx(float(value), rel=1e-3)


def test_a_log_that_overflows_is_an_error_and_the_remedy_works(deployment):
    workload, small_steps = jaxsim.generate(400, 2000, 2), deployment.replace(max_num_seqs=1, max_num_batched_tokens=16)

    def duration_s(dense, log_rows):
        return jaxsim.simulate(small_steps.replace(dense=dense), workload, log_rows=log_rows).summary["duration"]

    with pytest.raises(Exception, match="too long for the log"):
        jax.block_until_ready(jax.grad(duration_s)(1.0, log_rows=100))
    slope_s = jax.grad(duration_s)(1.0, int(jaxsim.simulate(small_steps, workload).log_rows))
    assert slope_s == pytest.approx(float(duration_s(2.0, None) - duration_s(1.0, None)), rel=1e-4)


def test_a_second_derivative_is_refused(deployment):
    with pytest.raises(RuntimeError, match="first derivatives only"):
        jax.grad(jax.grad(lambda rate: jaxsim.simulate(deployment, WORKLOAD.at_rate(rate)).summary["duration"]))(1.0)


def test_32_bit_mode_is_refused(deployment):
    with jax.enable_x64(False), pytest.raises(jaxsim.InputError, match="64-bit"):
        jaxsim.simulate(deployment, WORKLOAD)


def test_the_compiled_loops_copy_no_array_of_requests(deployment):
    """One copy in a loop would make the time quadratic."""
    workload = jaxsim.generate(20_000, 100, 10, 50.0, prefix_len=64)
    gradient = jax.grad(lambda rate: jaxsim.simulate(deployment, workload.at_rate(rate)).summary["mean_e2el_ms"])
    program = jax.jit(gradient).lower(1.0).compile().as_text()
    computations = {match[1]: match[0] for match in re.finditer(r"^(?:ENTRY )?(%\S+) \(.*?^}", program, re.M | re.S)}
    pending = re.findall(r'to_apply=(%[\w.]+), frontend_attributes={inlineable="false",xla_cpu_small_call', program)
    assert len(pending) >= 4
    while pending:
        text = computations.pop(pending.pop(), "")
        assert not re.search(r"\[\d{4,}[\d,]*\]\S* copy\(", text)
        pending += [name for name in re.findall(r"%[\w.-]+", text) if name in computations]
