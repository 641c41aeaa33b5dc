"""Sweeps on several devices, in several processes and through a kill give the table of a plain one."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import pytest
from pandas.testing import assert_frame_equal

import jaxsim

pytestmark = pytest.mark.slow

SERVING = """
model = "Meta-Llama-3.1-8B"
gpu = "rtxpro6000"
num-prompts = 200
input-len = 600
output-len = 100
range-ratio = 0.5
goodput = ["ttft:100", "tpot:30"]
max-num-seqs = [0, 4, 64]
request-rate = [2, 10, 30]
"""
TRAINING = """
model = "GPT-22B"
gpu = "h100"
gpus = 64
global-batch-size = 64
recompute = "full"
sequence-parallel = true
tensor-parallel-size = [3, 4, 8]
zero-stage = [0, 1]
hb-domain-size = [8, 16]
nic-bandwidth = { min = "50Gb/s", max = "800Gb/s", points = 7 }
"""
# An accelerator's way of batching, which a CPU can take too.
IN_LOCKSTEP = """
import importlib, jax, jaxsim
importlib.import_module("jaxsim.event_loop.launch").batches_in_lockstep = lambda: True
assert jax.local_device_count() == 3
jaxsim.sweep("study.toml", "out.parquet")
"""
KILLED = """
import os, signal, jaxsim
jaxsim.sweep("study.toml", "out.parquet", progress=lambda _, done, total: done and os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture
def start(tmp_path):
    def start(*arguments, devices=1, platforms="cpu"):
        settings = {"JAX_PLATFORMS": platforms, "JAX_NUM_CPU_DEVICES": str(devices), "XDG_CACHE_HOME": str(tmp_path)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=os.environ | settings, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def finished(process, code=0):
    printed, errors = process.communicate(timeout=600)
    assert process.returncode == code, errors
    return printed, errors


def on_two_hosts(start, *studies):
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = f"--coordinator-address 127.0.0.1:{free.getsockname()[1]} --num-processes 2 --process-id"
    commands = [f"-m jaxsim sweep {study} -o out.parquet --json {hosts} {place}" for place, study in enumerate(studies)]
    return [start(*command.split(), devices=2) for command in commands]


def assert_is_plain(folder):
    assert_frame_equal(jaxsim.read_sweep(folder / "out.parquet"), jaxsim.sweep(folder / "study.toml"), rtol=1e-9)


def test_serving_vmapped_and_sharded_over_devices(tmp_path, start):
    (tmp_path / "study.toml").write_text(SERVING)
    finished(start("-c", IN_LOCKSTEP, devices=3))
    assert_is_plain(tmp_path)


def test_a_sweep_killed_outright_resumes_on_two_hosts_of_two_devices(tmp_path, start):
    (tmp_path / "study.toml").write_text(TRAINING)
    finished(start("-c", KILLED), -signal.SIGKILL)
    assert not (tmp_path / "out.parquet").exists()
    first, second = (finished(process)[0] for process in on_two_hosts(start, "study.toml", "study.toml"))
    assert 0 < json.loads(first)["resumed"] < 84
    assert not second
    assert_is_plain(tmp_path)


def test_a_mistake_on_one_host_stops_both(tmp_path, start):
    (tmp_path / "study.toml").write_text(TRAINING)
    for process in on_two_hosts(start, "study.toml", "missing.toml"):
        assert "Process 1: Cannot read missing.toml" in finished(process, 2)[1]


@pytest.mark.parametrize("study", [SERVING, TRAINING], ids=["serving", "training"])
def test_a_gpu_gives_the_table_of_a_cpu(study, tmp_path, start):
    if jax.default_backend() == "cpu":
        pytest.skip("JAX sees no GPU; on a machine with one, run `make gpu`")
    (tmp_path / "study.toml").write_text(study)
    finished(start("-m", "jaxsim", "sweep", "study.toml", "-o", "out.parquet", "--accelerator", platforms=""))
    assert_is_plain(tmp_path)
