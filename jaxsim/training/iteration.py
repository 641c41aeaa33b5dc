"""The time and memory of one training iteration, for one layout or for many in one jitted pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxsim.topology.link import as_float
from jaxsim.training.flops import forward_flops
from jaxsim.training.job import Job
from jaxsim.training.layer import KernelTimes, Sizes, Split, kernel_times, layer_sizes
from jaxsim.training.layout import FULL, SELECTIVE, Layout
from jaxsim.training.memory import Memory, peak_memory, stage_weights
from jaxsim.training.schedule import Breakdown, breakdown
from jaxsim.training.stage import PerLayout, stage_of
from jaxsim.training.transfers import transfers_of

# These change which transfers happen and how often, but not how long each takes.
_WITHIN_RUN = ("interleave", "zero_stage", "recompute", "sequence_parallel")


class Iteration(NamedTuple):
    """Each array has the shape of the layouts."""

    time_s: PerLayout
    memory_bytes: PerLayout
    fits: Bool[Array, " layouts"]
    mfu: PerLayout  # The model's FLOPs, as a share of what the GPUs' peak at the recipe's precision would do.
    hfu: PerLayout  # With the recomputed ones.
    breakdown_s: Breakdown
    memory: Memory


class _Tables(NamedTuple):
    """Layouts share most of their work: a run of them shares its transfers, and many runs share a layer's kernels."""

    sizes: Sizes
    kernels: KernelTimes
    runs: Layout  # The first of each.
    split_of_run: Int[np.ndarray, " runs"]
    run_of_layout: Int[np.ndarray, " layouts"]


def iteration(job: Job, layout: Layout) -> Iteration:
    """Differentiable in every float of `job`. The layouts are host values, and are not checked: see `valid_layouts`."""
    layout = Layout(*np.broadcast_arrays(*(np.asarray(column, np.int32) for column in layout)))
    return _evaluate(job, _tabulate(job, layout), {name: getattr(layout, name) for name in _WITHIN_RUN})


def padded(index: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " padded"]:
    """With its last entry repeated up to a power of 2, so that few shapes are compiled."""
    return np.pad(index, (0, (1 << (len(index) - 1).bit_length()) - len(index)), mode="edge")


def _tabulate(job: Job, layout: Layout) -> _Tables:
    flat = Layout(*map(np.ravel, layout))
    is_first = np.arange(flat.tp.size) == 0
    for name in set(Layout._fields) - set(_WITHIN_RUN):
        is_first[1:] |= getattr(flat, name)[1:] != getattr(flat, name)[:-1]
    runs = flat.take(padded(np.flatnonzero(is_first)))
    columns = np.stack([getattr(runs, name) for name in Split._fields])
    keys = np.ravel_multi_index(tuple(columns), columns.max(axis=1) + 1)
    _, first, split_of_run = np.unique(keys, return_index=True, return_inverse=True)
    split = Split(*columns[:, padded(first)].astype(int))
    sizes = layer_sizes(job, split)
    run_of_layout = np.cumsum(is_first, dtype=np.int32).reshape(np.shape(layout.tp)) - 1
    return _Tables(sizes, kernel_times(job, split, sizes), runs, split_of_run, run_of_layout)


def _rows(table: Any, index: Int[Array, " rows"]) -> Any:
    return jax.tree.map(lambda column: column.at[index].get(mode="promise_in_bounds") if column.ndim else column, table)


@jax.jit
def _evaluate(job: Job, tables: _Tables, within_run: dict[str, Int[Array, " layouts"]]) -> Iteration:
    runs = Layout(*map(as_float, tables.runs))
    sizes, kernels = _rows((tables.sizes, tables.kernels), tables.split_of_run)
    stage = stage_of(job, runs)
    weights = stage_weights(job, runs, stage, sizes)
    # The barrier keeps XLA from working out a run's transfers again for each of its layouts.
    by_run = jax.lax.optimization_barrier(
        (stage, sizes, kernels, weights, transfers_of(job, runs, stage, sizes, weights))
    )
    layout, (stage, sizes, kernels, weights, transfers) = _rows((runs, by_run), tables.run_of_layout)
    layout = layout._replace(**within_run)

    parts_s = breakdown(job, layout, stage, weights, kernels, transfers)
    memory = peak_memory(job, layout, stage, sizes, weights)
    time_s, memory_bytes = jnp.asarray(sum(parts_s)), jnp.asarray(sum(memory))

    flops = forward_flops(job.model, job.recipe)
    selective = job.assumptions.recomputed_attention_passes * flops.attention * (layout.recompute == SELECTIVE)
    recomputed = jnp.where(layout.recompute == FULL, flops.linear + flops.attention, selective)
    peak_flops_per_token = time_s * job.gpus * job.peak_flops_per_s / job.tokens
    mfu = 3 * sum(flops) / peak_flops_per_token
    hfu = mfu + recomputed / peak_flops_per_token
    return Iteration(time_s, memory_bytes, memory_bytes <= job.memory_limit_bytes, mfu, hfu, parts_s, memory)
