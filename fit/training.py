"""Fitting `TrainingScale` to measured runs. `python -m jaxsim.fit.training RUNS.csv` writes the built-in one."""

import csv
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxsim.errors import InputError
from jaxsim.files import write_whole
from jaxsim.specs import ModelShape
from jaxsim.training import RECOMPUTE, Job, Layout, TrainingScale, iteration, training_job
from jaxsim.training.scale import TRAINING_SCALE_FILE

_STEPS = 30
_NUDGE = 1e-4
# A prior: each ratio is 1 to within a factor of about 1.5, and a run is measured and modelled to about 2%.
_PRIOR_WEIGHT = 0.02 / 0.4


class Run(NamedTuple):
    name: str
    job: Job
    layout: Layout
    measured_s: float
    is_timed: bool  # Its source gives seconds, rather than rounded TFLOP/s.

    def predicted_s(self, scale: TrainingScale) -> Float[Array, "*scales"]:
        return iteration(dataclasses.replace(self.job, scale=scale), self.layout).time_s

    def shares(self) -> Float[np.ndarray, " ratios"]:
        """Of the measured time, what each ratio of the scale multiplies. A time is linear in them between its kinks."""
        nudged = 1 + _NUDGE * np.eye(len(TrainingScale._fields), len(TrainingScale._fields) + 1)
        times_s = np.asarray(self.predicted_s(TrainingScale(*nudged)))
        return (times_s[:-1] - times_s[-1]) / _NUDGE / self.measured_s


def fit_scale(shares: Float[np.ndarray, "runs ratios"]) -> TrainingScale:
    """Least squares on the logarithm of time, with the prior, by Gauss-Newton steps."""
    logs, prior = np.zeros(shares.shape[1]), _PRIOR_WEIGHT * np.eye(shares.shape[1])
    for _ in range(_STEPS):
        parts = shares * np.exp(logs)
        slopes = np.concatenate([parts / parts.sum(axis=1, keepdims=True), prior])
        logs -= np.linalg.lstsq(slopes, np.concatenate([np.log(parts.sum(axis=1)), prior @ logs]))[0]
    return TrainingScale(*np.exp(logs).tolist())


def held_out_s(runs: list[Run], may_fit: Sequence[bool]) -> Float[np.ndarray, " runs"]:
    """Each run's time, under a scale fitted to those that `may_fit` marks among the runs of other models."""
    fitted = list(itertools.compress(runs, may_fit))
    shares, models = np.array([run.shares() for run in fitted]), np.array([run.job.model.name for run in fitted])
    scales = {run.job.model.name: fit_scale(shares[models != run.job.model.name]) for run in runs}
    return np.array([run.predicted_s(scales[run.job.model.name]) for run in runs])


def read_runs(path: str | Path, preset: str | None = None) -> list[Run]:
    """A table of Megatron-LM runs of dense models. Its notes say which ran the software of 2021."""
    try:
        with Path(path).open(encoding="utf-8", newline="") as file:
            return [_run(row, preset) for row in csv.DictReader(file)]
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read training runs from {path} ({error}). Give a table of them.") from error


def _run(row: dict[str, str], preset: str | None) -> Run:
    def numbers(*names: str) -> Any:
        return [int(row[name]) for name in names]

    if (row["experts"], row["precision"], row["dp_sharding"]) != ("1", "16bit", "none"):
        raise InputError(f"{row['run_id']}: only dense 16-bit runs without DP sharding can be read")
    sizes = numbers("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab", "seq_len")
    model = dataclasses.replace(
        ModelShape(row["model"], *sizes), tied_embeddings=True, gated_mlp=row["gated_mlp"] == "1"
    )
    job = training_job(
        model,
        row["gpu_type"].partition("-")[0],
        *numbers("gpus", "global_batch"),
        preset=preset or ("megatron-2021" if "2021 software" in row["notes"] else "megatron-2022"),
        scale=TrainingScale(),
        hb_domain_size=int(row["hb_domain_gpus"]),
        nic_bandwidth=row["nic_gbps_per_gpu"] + "Gb/s",
    )
    degrees = numbers("tp", "cp", "dp", "pp", "ep", "interleave", "micro_batch")
    layout = Layout(*degrees)._replace(
        recompute=RECOMPUTE.index(row["recompute"]), sequence_parallel=int(row["sequence_parallel"])
    )
    return Run(row["run_id"], job, layout, float(row["iteration_s"]), row["iteration_basis"] == "reported")


if __name__ == "__main__":
    timed = [run for run in read_runs(sys.argv[1]) if run.is_timed]
    fitted = fit_scale(np.array([run.shares() for run in timed]))
    record = {"runs": [run.name for run in timed], "scale": {key: round(x, 3) for key, x in fitted._asdict().items()}}
    write_whole(TRAINING_SCALE_FILE, json.dumps(record, indent=2) + "\n")
