"""The fastest layouts that fit in memory."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import InputError
from jaxsim.specs import Gpu, ModelShape
from jaxsim.specs.units import GIB
from jaxsim.training.iteration import Iteration, iteration, padded
from jaxsim.training.job import Job, training_job
from jaxsim.training.layer import Split, pack_notes
from jaxsim.training.layout import Layout
from jaxsim.training.recipe import check_count
from jaxsim.training.space import valid_layouts


class Ranking(NamedTuple):
    """The fastest first, in NumPy arrays. `iteration(job, ranking.best)` is the differentiable form of the first."""

    job: Job
    layouts: Layout
    iterations: Iteration
    valid: int  # The layouts that were evaluated,
    fitting: int  # and those of them that fit in memory.

    @property
    def best(self) -> Layout:
        return self.layouts.take(0)

    @property
    def time_s(self) -> float:
        """Of the best."""
        return float(self.iterations.time_s[0])

    def notes(self) -> list[str]:
        """What was borrowed, extrapolated or assumed for the best."""
        job, split = self.job, Split(*(getattr(self.layouts, name)[:1].astype(int) for name in Split._fields))
        if job.assumptions.flat_efficiency:
            return ["These are the Rail-only paper's assumptions as reconstructed, not a prediction for real hardware."]
        notes = pack_notes(job, split)
        if (job.hardware.gpu.name, job.recipe.attention, job.model.experts) != ("a100", "unfused", 0):
            notes.append(
                "Training was checked against runs of dense models on A100s, with unfused attention. "
                "This prediction rests on the GPU's pack, and no measured run has checked it."
            )
        return notes


def search(job: Job, top: int = 5, **fixed: Any) -> Ranking:
    """Evaluate all `valid_layouts(job, **fixed)` in one jitted pass, and keep the `top` fastest that fit."""
    check_count("--top", top)
    layouts = valid_layouts(job, **fixed)
    valid = len(layouts.tp)
    everything = iteration(job, layouts.take(padded(np.arange(valid))))
    results: Any = jax.tree.map(lambda column: np.asarray(column)[:valid], everything)
    fitting = np.flatnonzero(results.fits)
    if not len(fitting):
        raise InputError(_too_large(job, results))
    times_s = results.time_s[fitting]
    last = min(top, len(fitting)) - 1
    near = fitting[times_s <= np.partition(times_s, last)[last]]
    best = near[np.lexsort((results.memory_bytes[near], results.time_s[near]))[:top]]
    return Ranking(job, layouts.take(best), jax.tree.map(lambda column: column[best], results), valid, len(fitting))


def train(
    model: str | Path | ModelShape,
    gpu: str | Path | Gpu,
    gpus: int,
    global_batch_size: int,
    top: int = 5,
    **settings: Any,
) -> Ranking:
    """One training iteration. `settings` are those of `training_job` and of `Layout`; what they leave open is searched."""
    fixed = {name: settings.pop(name) for name in Layout._fields if name in settings}
    return search(training_job(model, gpu, gpus, global_batch_size, **settings), top, **fixed)


def _too_large(job: Job, results: Any) -> str:
    least = np.argmin(results.memory_bytes)
    parts = ", ".join(f"{name} {column[least] / GIB:,.1f}" for name, column in results.memory._asdict().items())
    return (
        f"{job.model.name} does not fit on {job.gpus:,} {job.hardware.gpu.name}: the leanest layout takes "
        f"{results.memory_bytes[least] / GIB:,.1f} GiB a GPU ({parts}) of the {job.memory_limit_bytes / GIB:.1f} allowed. "
        "Give more --gpus, a shorter --seq-length, or leave --zero-stage, --recompute and the degrees to the search."
    )
