"""With an accelerator as JAX's default, the event loop still runs on the host. These tests pretend to have one."""

import importlib

import jax
import numpy as np
import pytest
from jax import export, lax

import jaxsim

pytestmark = pytest.mark.slow

launch = importlib.import_module("jaxsim.event_loop.launch")


@pytest.fixture
def with_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def mean_ttft_ms(dense):
    deployment = jaxsim.deploy("Meta-Llama-3.1-8B", "rtx4090").replace(dense=dense)
    return jaxsim.simulate(deployment, jaxsim.generate(50, 300, 20, 8.0)).summary["mean_ttft_ms"]


def test_a_users_jit_calls_the_host_once_unless_the_accelerator_is_asked_for(with_a_gpu, monkeypatch):
    calls, lockstep = [], []
    monkeypatch.setattr(jax, "pure_callback", lambda run, _, *arguments: calls.append(run) or run(*arguments))
    machine = launch.Machine
    monkeypatch.setattr(launch, "Machine", lambda **choice: lockstep.append(choice["lockstep"]) or machine(**choice))

    jax.jit(mean_ttft_ms).trace(1.0)
    assert calls
    assert set(lockstep) == {False}
    calls.clear()
    lockstep.clear()
    with jaxsim.on_accelerator():
        jax.jit(mean_ttft_ms).trace(1.0)
    assert (calls, set(lockstep)) == ([], {True})


def test_what_is_compiled_for_a_gpu_holds_no_loop(with_a_gpu, monkeypatch):
    def count(machine, limit):
        return lax.while_loop(lambda done: done < limit, lambda done: done + 1, 0)

    def text(platform):
        return export.export(jax.jit(lambda limit: launch.launch(count, limit)), platforms=[platform])(5).mlir_module()

    # JAX lowers a real callback only with the plugin installed.
    monkeypatch.setattr(jax, "pure_callback", lambda run, shapes, constants, leaves: leaves[0])
    assert "while" in text("cpu")
    assert "while" not in text("cuda")


def test_the_call_to_the_host_gives_the_same_values_and_slopes(monkeypatch):
    def computed():
        jax.clear_caches()
        return jax.jit(jax.vmap(jax.value_and_grad(mean_ttft_ms)))(np.array([1.0, 1.5]))

    expected = computed()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    np.testing.assert_allclose(computed(), expected, rtol=1e-12)
    jax.clear_caches()


def test_asking_for_an_accelerator_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(jaxsim.InputError, match="no accelerator"), jaxsim.on_accelerator():
        pass
