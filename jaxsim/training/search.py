"""The fastest layouts that fit in memory."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxsim.costs.median_pack import MedianPack
from jaxsim.errors import InputError
from jaxsim.programs import KeptJit, allow_as_outputs
from jaxsim.specs import Gpu, ModelShape
from jaxsim.specs.units import GIB
from jaxsim.topology.link import as_float
from jaxsim.training.iteration import Iteration, Tables, assemble, padded_index, plan_of, rows_of, tabulate
from jaxsim.training.job import Job, training_job
from jaxsim.training.layer import Split, pack_notes
from jaxsim.training.layout import VARIANTS, Layout
from jaxsim.training.memory import Memory
from jaxsim.training.recipe import check_count
from jaxsim.training.schedule import Breakdown
from jaxsim.training.space import layout_grid

_LEAST_PLANS = 2**15  # So that a sweep over networks mostly shares one compilation.
MAX_TOP = 1000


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
        return layout_notes(self.job, self.best)


def layout_notes(job: Job, layout: Layout) -> list[str]:
    split = Split(*(np.array([getattr(layout, name)], int) for name in Split._fields))
    if job.assumptions.flat_efficiency:
        return ["These are the Rail-only paper's assumptions as reconstructed, not a prediction for real hardware."]
    notes = pack_notes(job, split)
    if isinstance(job.hardware.source, MedianPack):
        notes.insert(0, "Kernels take the median of the built-in packs; the notes on them are for the nearest.")
    if (job.hardware.gpu.name, job.recipe.attention, job.model.experts) != ("a100", "unfused", 0):
        notes.append(
            "Training was checked against runs of dense models on A100s, with unfused attention. "
            "This prediction rests on the GPU's pack, and no measured run has checked it."
        )
    return notes


def search(job: Job, top: int = 5, **fixed: Any) -> Ranking:
    """Evaluate all `valid_layouts(job, **fixed)` in one jitted pass, and keep the `top` fastest that fit."""
    check_count("--top", top, MAX_TOP)
    layouts, is_valid = layout_grid(job, **fixed)
    plans = padded_index(is_valid.shape[1], _LEAST_PLANS)
    layouts = Layout(*(column if name in VARIANTS else column[plans] for name, column in layouts._asdict().items()))
    is_valid = np.pad(is_valid, ((0, 0), (0, len(plans) - is_valid.shape[1])))
    picked = _pick(job, layouts, tabulate(job, layouts), is_valid, top=top)
    layouts, results, fitting = jax.device_get(picked)
    if not fitting:
        leanest = rows_of(results, -1)
        parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in leanest.memory._asdict().items())
        raise InputError(too_large(job, leanest.memory_bytes / GIB, job.memory_limit_bytes / GIB, f" ({parts})"))
    order = np.argsort(results.time_s[: min(top, fitting)], kind="stable")
    return Ranking(job, rows_of(layouts, order), rows_of(results, order), int(is_valid.sum()), int(fitting))


def _fastest(
    job: Job, layouts: Layout, tables: Tables, is_valid: Bool[Array, "variants plans"], top: int
) -> tuple[Layout, Iteration, Int[Array, ""]]:
    """The `top` fastest that fit and then the leanest, and how many fit. Only these few get a whole breakdown."""
    grid = Layout(*map(as_float, layouts))
    plan = plan_of(job, grid, tables)
    results = assemble(job, grid, plan)
    memory_bytes = jnp.where(is_valid, results.memory_bytes, jnp.inf)
    fits = memory_bytes <= job.memory_limit_bytes
    # In 32 bits XLA selects, where in 64 it sorts everything.
    _, fastest = lax.top_k(-jnp.where(fits, results.time_s, jnp.inf).astype(jnp.float32).ravel(), top)
    variant, row = jnp.divmod(jnp.append(fastest, jnp.argmin(memory_bytes)), is_valid.shape[1])
    chosen = Layout(
        *(column[variant, 0] if name in VARIANTS else column[row] for name, column in layouts._asdict().items())
    )
    return chosen, assemble(job, Layout(*map(as_float, chosen)), rows_of(plan, row)), fits.sum()


# A search is short, and optimising its machine code would take ten times as long as running it.
_pick = KeptJit(_fastest, "top", compiler_options={"xla_backend_optimization_level": 0})
allow_as_outputs(Layout, Iteration, Breakdown, Memory)


def train(
    model: str | Path | ModelShape,
    gpu: str | Path | Gpu | None,
    gpus: int,
    global_batch_size: int,
    top: int = 5,
    **settings: Any,
) -> Ranking:
    """One training iteration. `settings` are those of `training_job` and `Layout`; the rest is searched."""
    fixed = {name: settings.pop(name) for name in Layout._fields if name in settings}
    return search(training_job(model, gpu, gpus, global_batch_size, **settings), top, **fixed)


def too_large(job: Job, needed_gib: float, allowed_gib: float, parts: str = "") -> str:
    return (
        f"{job.model.name} does not fit on {job.gpus:,} {job.hardware.gpu.name}: the leanest layout takes "
        f"{needed_gib:,.1f} GiB a GPU{parts} of the {allowed_gib:.1f} allowed. "
        "Give more --gpus, a shorter --seq-length, or leave --zero-stage, --recompute and the degrees to the search."
    )
