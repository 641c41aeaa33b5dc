"""The time and memory of one training iteration, for one layout or for many in one jitted pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxsim.event_loop.xla_cpu import opaque
from jaxsim.topology.link import as_float
from jaxsim.training.flops import forward_flops
from jaxsim.training.job import Job
from jaxsim.training.layer import KernelTimes, Sizes, Split, kernel_times, layer_sizes
from jaxsim.training.layout import FULL, SELECTIVE, Layout
from jaxsim.training.memory import Memory, Weights, peak_memory, stage_weights
from jaxsim.training.schedule import Breakdown, breakdown
from jaxsim.training.space import checked_layouts
from jaxsim.training.stage import PerLayout, Stage, stage_of
from jaxsim.training.transfers import Transfers, transfers_of

_LEAST_SPLITS = 2**11


class Iteration(NamedTuple):
    """Each array has the shape of the layouts."""

    time_s: PerLayout
    memory_bytes: PerLayout
    fits: Bool[Array, " layouts"]
    mfu: PerLayout  # The model's FLOPs, as a share of what the GPUs' peak at the recipe's precision would do.
    hfu: PerLayout  # With the recomputed ones.
    breakdown_s: Breakdown
    memory: Memory


class Tables(NamedTuple):
    """What the host works out from the pack."""

    sizes: Sizes
    kernels: KernelTimes
    row: Int[np.ndarray, "*plans"]  # Of each plan, in those two.


class Plan(NamedTuple):
    """The costly part of a layout's evaluation, which does not depend on its `VARIANTS`."""

    stage: Stage
    sizes: Sizes
    kernels: KernelTimes
    weights: Weights
    transfers: Transfers


def iteration(job: Job, layout: Layout) -> Iteration:
    """Differentiable in every float of `job`. The layouts are host values, such as those of `valid_layouts`."""
    layout = checked_layouts(job, layout)
    # One layout takes milliseconds as it is, and compiling it for each model and recipe would take seconds.
    evaluate = jax.jit(_evaluate) if layout.tp.ndim else _evaluate
    return evaluate(job, layout, tabulate(job, layout))


def _evaluate(job: Job, layout: Layout, tables: Tables) -> Iteration:
    layout = Layout(*map(as_float, layout))
    return assemble(job, layout, plan_of(job, layout, tables))


def tabulate(job: Job, layout: Layout) -> Tables:
    columns = np.stack([np.ravel(getattr(layout, name)) for name in Split._fields])
    keys = np.ravel_multi_index(tuple(columns), columns.max(axis=1) + 1)
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    split = Split(*columns[:, first].astype(int))
    sizes = layer_sizes(job, split)
    sizes, kernels = rows_of((sizes, kernel_times(job, split, sizes)), padded_index(len(first), _LEAST_SPLITS))
    return Tables(sizes, kernels, row.reshape(np.shape(layout.tp)))


def padded_index(count: int, least: int) -> Int[np.ndarray, " padded"]:
    """Of `count` rows, repeated up to a power of 2, so that few shapes are compiled."""
    return np.arange(max(least, 1 << (count - 1).bit_length())) % count


def rows_of(table: Any, index: Int[Any, "*rows"]) -> Any:
    return jax.tree.map(lambda column: column[index] if jnp.ndim(column) else column, table)


def plan_of(job: Job, layout: Layout, tables: Tables) -> Plan:
    sizes, kernels = rows_of((tables.sizes, tables.kernels), tables.row)
    stage = stage_of(job, layout)
    weights = stage_weights(job, layout, stage, sizes)
    plan = Plan(stage, sizes, kernels, weights, transfers_of(job, layout, stage, sizes, weights))
    # This keeps XLA from working out a plan again for each variant and each part of the breakdown.
    return opaque(plan) if layout.tp.ndim else plan


def assemble(job: Job, layout: Layout, plan: Plan) -> Iteration:
    stage, sizes, kernels, weights, transfers = plan
    parts_s = breakdown(job, layout, stage, weights, kernels, transfers)
    memory = peak_memory(job, layout, stage, sizes, weights)
    time_s, memory_bytes = jnp.asarray(sum(parts_s)), jnp.asarray(sum(memory))
    mfu, hfu = utilizations(job, layout.recompute, time_s * job.peak_flops_per_s)
    return Iteration(time_s, memory_bytes, memory_bytes <= job.memory_limit_bytes, mfu, hfu, parts_s, memory)


def utilizations(job: Job, recompute: Any, peak_flops: Any) -> tuple[PerLayout, PerLayout]:
    """MFU and HFU, from what one GPU's peak would do in the iteration. NumPy arrays stay on the host."""
    flops = forward_flops(job.model, job.recipe)
    selective = job.assumptions.recomputed_attention_passes * flops.attention * (recompute == SELECTIVE)
    recomputed = selective + (flops.linear + flops.attention) * (recompute == FULL)
    peak_flops_per_token = peak_flops * job.gpus / job.tokens
    mfu = 3 * sum(flops) / peak_flops_per_token
    return mfu, mfu + recomputed / peak_flops_per_token
