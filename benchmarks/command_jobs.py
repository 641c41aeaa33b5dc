"""Each command's work at three sizes, as its arguments and as a call from Python. Inputs are written to `folder`."""

import csv
import itertools
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jaxsim

SIZES = ("small", "usual", "large")
LLAMA = "Meta-Llama-3.1-8B"
RUN = "serving_runs/rtx4090-llama-3.1-8b"
# Lengths are log-normal, with these medians for prompts and for outputs.
_LOG_MEDIAN_TOKENS, _LOG_SPREAD, _MOST_TOKENS = (6.7, 5.0), 0.8, 8000


class Job(NamedTuple):
    """One piece of work: its size in words, the command's arguments, and the same as a call from Python."""

    what: str
    arguments: list[Any]
    call: Callable[[], Any]


class Inputs(NamedTuple):
    """Makes a job's input files."""

    size: int  # An index into `SIZES`.
    folder: Path
    data: Path  # The public measurements.

    def of(self, *by_size):
        """The one of these three values that goes with this size."""
        return by_size[self.size]

    def trace(self, requests: int, rate: float) -> Path:
        """Write a trace of Poisson arrivals, with lengths like a chat service's."""
        path, draw, arrival_s = self.folder / "trace.csv", random.Random(0), 0.0
        if not path.exists():
            with path.open("w", newline="") as stream:
                rows = csv.writer(stream)
                rows.writerow(["arrival_s", "prompt_tokens", "output_tokens"])
                for _ in range(requests):
                    arrival_s += draw.expovariate(rate)
                    lengths = (
                        min(1 + int(draw.lognormvariate(mean, _LOG_SPREAD)), _MOST_TOKENS)
                        for mean in _LOG_MEDIAN_TOKENS
                    )
                    rows.writerow([f"{arrival_s:.6f}", *lengths])
        return path

    def study(self, *lines: str) -> Path:
        """Write a study file."""
        path = self.folder / "study.toml"
        path.write_text("\n".join(lines))
        return path

    def runs(self, count: int) -> list[Path]:
        """Copies of one measured run of 300 requests."""
        copies = [self.folder / f"run{index}" for index in range(count)]
        return [copy if copy.exists() else shutil.copytree(self.data / RUN, copy) for copy in copies]


def flags(**settings: Any) -> list[Any]:
    """Settings as command-line words."""
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]


def _serving(inputs: Inputs, more: list[Any], function: Callable[..., Any], replicas: int = 1) -> Job:
    requests, engine = inputs.of(2000, 20_000, 200_000), {"model": LLAMA, "gpu": "h100", "replicas": replicas}
    trace = inputs.trace(requests, rate=10 * replicas)
    return Job(
        f"{requests:,} requests",
        [*more, *flags(**engine, trace=trace)],
        lambda: function(jaxsim.deploy(**engine), jaxsim.read_trace(trace)),
    )


def simulate(inputs: Inputs) -> Job:
    return _serving(inputs, ["simulate"], lambda *given: jaxsim.simulate(*given))


def replicas(inputs: Inputs) -> Job:
    return _serving(inputs, ["simulate"], lambda *given: jaxsim.simulate(*given), replicas=8)


def sensitivity(inputs: Inputs) -> Job:
    return _serving(inputs, ["simulate", "--sensitivity"], lambda *given: jaxsim.elasticities(*given))


def report(inputs: Inputs) -> Job:
    page, trace = inputs.folder / "run.html", inputs.folder / "run.json"

    def write(deployment, workload):
        result = jaxsim.simulate(deployment, workload)
        jaxsim.report.serving_report(deployment, result).save(page)
        jaxsim.report.write_perfetto(result, trace)

    return _serving(inputs, ["simulate", *flags(report=page, perfetto=trace)], write)


def capacity(inputs: Inputs) -> Job:
    limit = ["capacity", "--limit", "p99_ttft_ms:500"]
    return _serving(inputs, limit, lambda *given: jaxsim.capacity(*given, p99_ttft_ms=500))


def step(inputs: Inputs) -> Job:
    model, tp = inputs.of((LLAMA, 1), ("Meta-Llama-3.1-70B", 4), ("DeepSeek-R1", 8))
    engine, batch = {"model": model, "gpu": "h200", "tensor_parallel_size": tp}, {"decodes": 64, "context": 2048}
    return Job(model, ["step", *flags(**engine, **batch)], lambda: jaxsim.deploy(**engine).breakdown(**batch))


def train(inputs: Inputs) -> Job:
    model, gpus, batch = inputs.of(("GPT-22B", 64, 256), ("GPT-175B", 3072, 1536), ("GPT-1T", 30720, 7680))
    job = {"model": model, "gpu": "h100", "gpus": gpus, "global_batch_size": batch}
    return Job(f"{gpus:,} GPUs", ["train", *flags(**job)], lambda: jaxsim.train(**job))


def network(inputs: Inputs) -> Job:
    gpus = inputs.of(1024, 32768, 327680)
    return Job(
        f"{gpus:,} GPUs",
        ["network", "--gpus", gpus, "--failures"],
        lambda: jaxsim.report.network_report(jaxsim.topology.make_fabric("h100", gpus), failures=True),
    )


def _design_space(inputs: Inputs, requests: int, *lines: str) -> Path:
    fixed = f'model = "{LLAMA}"', f'trace = "{inputs.trace(requests, rate=10).name}"'
    return inputs.study(*fixed, 'gpu = ["h100", "h200"]', "tensor-parallel-size = [1, 2]", *lines)


def sweep(inputs: Inputs) -> Job:
    rates = inputs.of(5, 100, 1000)
    study = _design_space(inputs, 2000, f"rate-scale = {{ min = 0.5, max = 2, points = {rates} }}")
    return Job(f"{4 * rates:,} designs", ["sweep", study], lambda: jaxsim.sweep(study))


def optimize(inputs: Inputs) -> Job:
    requests = inputs.of(500, 2000, 20_000)
    study = _design_space(
        inputs,
        requests,
        "max-num-seqs = { min = 16, max = 512, log = true }",
        "rate-scale = { min = 0.5, max = 8, log = true }",
        'minimize = "usd_per_million_tokens"',
        "constraints = { p99_ttft_ms = { max = 500 }, p99_tpot_ms = { max = 30 } }",
    )
    return Job(f"{requests:,} requests", ["optimize", study], lambda: jaxsim.optimize(study))


def fit(inputs: Inputs) -> Job:
    name, known = inputs.of(
        ("nccl-tests/h100_1node_8gpu.txt", {"gpu": "h100"}),
        ("profiles/llmservingsim/rtx4090-llama-3.1-8b", {}),
        ("profiles/frontier/a800-qwen3-30b-a3b", {"model": "Qwen3-30B-A3B", "gpu": "a800"}),
    )
    path, output = inputs.data / name, inputs.folder / "costs.json"
    arguments = ["fit", path, *flags(**known, output=output)]
    return Job(path.name, arguments, lambda: jaxsim.fit.fit_profile(path, **known))


def validate(inputs: Inputs) -> Job:
    rows, table = inputs.of(4, 40, 400), inputs.folder / "points.csv"
    with (inputs.data / "benchmark_points.csv").open() as lines:
        table.write_text("".join(itertools.islice(lines, 1 + rows)))
    return Job(f"{rows} benchmarks", ["validate", table], lambda: jaxsim.validate(table))


def calibrate(inputs: Inputs) -> Job:
    runs, output = inputs.runs(inputs.of(1, 2, 20)), inputs.folder / "costs.json"
    arguments = ["calibrate", *runs, *flags(gpu="rtx4090", output=output)]
    return Job(f"{300 * len(runs):,} requests", arguments, lambda: jaxsim.calibrate(runs, "rtx4090"))


def verdict(inputs: Inputs) -> Job:
    runs = inputs.runs(inputs.of(1, 4, 40))
    arguments = ["verdict", *runs, *flags(baseline="rtx4090", candidate="rtx4090")]
    return Job(f"{300 * len(runs):,} requests", arguments, lambda: jaxsim.verdict(runs, "rtx4090", "rtx4090"))


ON_MEASUREMENTS = (fit, validate, calibrate, verdict)
_OTHERS = (simulate, replicas, sensitivity, report, capacity, step, train, network, sweep, optimize)
JOBS = {make.__name__: make for make in (*_OTHERS, *ON_MEASUREMENTS)}
