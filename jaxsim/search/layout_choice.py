"""The fastest layout that fits, for each of many networks and GPUs of one job."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim.event_loop import opaque
from jaxsim.module import Module
from jaxsim.search.devices import over_rows
from jaxsim.search.outcomes import Index, numbered
from jaxsim.topology import Fabric, Link
from jaxsim.topology.link import as_float
from jaxsim.training import Job, Layout
from jaxsim.training.layer import KernelTimes, Sizes, Split, kernel_times, layer_sizes
from jaxsim.training.layout import VARIANTS
from jaxsim.training.memory import peak_memory, stage_weights
from jaxsim.training.schedule import breakdown
from jaxsim.training.space import Grid
from jaxsim.training.stage import stage_of
from jaxsim.training.transfers import transfers_of

_PLAN_FIELDS = [name for name in Layout._fields if name not in VARIANTS]
_UNFIT = 2.0**40  # Seconds for each byte, which ranks a layout that does not fit after any that does.


class Network(NamedTuple):
    """The rows of an array that has a column for each design."""

    kind: Any
    gpus: Any
    hb_domain_size: Any
    hb_bandwidth: Any
    hb_latency: Any
    nic_bandwidth: Any
    nic_latency: Any
    radix: Any
    oversubscription: Any


class Plans(NamedTuple):
    """A `Grid` in the form that the compiled code takes."""

    fields: Int[np.ndarray, "fields plans"]
    variants: Int[np.ndarray, "4 variants plans"]  # The fields of `VARIANTS`, and whether they are valid.
    splits: Int[np.ndarray, "4 splits"]  # The distinct ones,
    split: Int[np.ndarray, " plans"]  # and which each plan has.


class Candidates(NamedTuple):
    """Each design chooses among a run of the plans."""

    plans: Plans
    tables: Float[np.ndarray, "entries splits"] | None  # None if the GPU's speeds differ from design to design.
    constants: tuple[tuple[str, int], ...]  # The `VARIANTS` that the whole study fixes.
    first: Index
    length: Index


class _Constants(Module):
    """The compiler drops the transfers that these rule out."""

    variants: tuple[tuple[str, int], ...] = eqx.field(static=True)


class _Rows(NamedTuple):
    """A row is one plan of one design."""

    plans: Int[Array, "fields rows"]
    variants: Int[Array, "4_variants rows"]
    tables: Float[Array, "entries rows"]
    numbers: Float[Array, "numbers rows"]  # Those of `Network`, the batch's size, and the bytes allowed.


def fabric_of(fabric: Fabric, network: Float[Array, "numbers designs"]) -> Fabric:
    each = Network(*network)
    return dataclasses.replace(
        fabric,
        **{name: getattr(each, name) for name in ("kind", "gpus", "hb_domain_size", "radix", "oversubscription")},
        hb=Link(each.hb_bandwidth, each.hb_latency),
        nic=Link(each.nic_bandwidth, each.nic_latency),
    )


def plans_of(grid: Grid) -> Plans:
    layouts, is_valid = grid
    splits = [getattr(layouts, name) for name in Split._fields]
    split, examples = numbered(splits, is_valid.shape[1])
    return Plans(
        np.array([getattr(layouts, name) for name in _PLAN_FIELDS], np.int32),
        np.array(np.broadcast_arrays(*(getattr(layouts, name) for name in VARIANTS), is_valid), np.int8),
        np.array(splits, int)[:, examples],
        split,
    )


def tables_of(job: Job, splits: Int[np.ndarray, "4 splits"]) -> Float[np.ndarray, "entries splits"]:
    """`Sizes` and then `KernelTimes`."""
    sizes = layer_sizes(job, Split(*splits))
    return np.array(np.broadcast_arrays(*sizes, *kernel_times(job, Split(*splits), sizes)))


def blanked(job: Job) -> Job:
    """Without what tables and networks hold, so that every GPU, cluster size and batch size shares one compilation."""
    recipe = dataclasses.replace(job.recipe, global_batch_size=1, gpu_memory_utilization=1.0)
    return dataclasses.replace(job, recipe=recipe, gpus=0, hardware=None)  # type: ignore[arg-type]


def fastest_layouts(
    job: Job,
    candidates: Candidates,
    network: Float[np.ndarray, "numbers designs"],
    spec: dict[str, Any],
    allowed_bytes: Float[np.ndarray, " designs"],
) -> tuple[Layout, Float[np.ndarray, " designs"], Float[np.ndarray, " designs"]]:
    """Each design's layout, with its time and memory; its leanest if none fits. `spec` has the fields of `Gpu`."""
    plans, tables, constants, first, count = candidates
    design, starts = np.arange(len(count)).repeat(count), count.cumsum() - count
    place = np.arange(len(design)) - starts.repeat(count)
    plan = first.repeat(count) + place
    entry = plans.split[plan]
    if tables is None:
        tables, entry = _tables_by_gpu(job, plans.splits, entry, spec, design)
    numbers = np.array([*network, np.full(len(count), job.recipe.global_batch_size), allowed_bytes])
    variants = plans.variants.reshape(-1, len(plans.split))

    def rows(part: Any) -> _Rows:
        return _Rows(
            plans.fields.take(plan[part], axis=1),
            variants.take(plan[part], axis=1),
            tables.take(entry[part], axis=1),
            numbers.take(design[part], axis=1),
        )

    shared = blanked(job), _Constants(constants)
    rank, variant, time_s, memory_bytes = over_rows(_best_variants, shared, rows, len(design))

    # As in `search`, a tie goes to the first variant and then to the first plan.
    order = rank.astype(np.float32).view(np.int32).astype(int) << 32 | variant.astype(int) << 24 | place
    row = starts + (np.minimum.reduceat(order, starts) & (2**24 - 1))
    fields = *plans.fields.take(plan[row], axis=1), *plans.variants[:-1, variant[row].astype(int), plan[row]]
    return Layout(**dict(zip((*_PLAN_FIELDS, *VARIANTS), fields, strict=True))), time_s[row], memory_bytes[row]


def _tables_by_gpu(
    job: Job, splits: Int[np.ndarray, "4 splits"], split: Index, spec: dict[str, Any], design: Index
) -> tuple[Float[np.ndarray, "entries pairs"], Index]:
    """For each distinct pair of a split and a GPU, and which pair each row has."""
    speeds = {name: values for name, values in spec.items() if name.endswith("_per_s") and np.ndim(values)}
    pair, examples = numbered([split, numbered(list(speeds.values()), design[-1] + 1)[0][design]], len(design))
    spec = spec | {name: values[design[examples]] for name, values in speeds.items()}
    flops_per_s = {arithmetic: spec[f"{arithmetic}_flops_per_s"] for arithmetic in job.hardware.flops_per_s}
    job = eqx.tree_at(
        lambda job: (job.hardware.flops_per_s, job.hardware.memory_bandwidth_bytes_per_s),
        job,
        (flops_per_s, spec["memory_bandwidth_bytes_per_s"]),
    )
    return tables_of(job, splits[:, split[examples]]), pair


def _best_variants(shared: tuple[Job, _Constants], rows: _Rows) -> Float[Array, "4 rows"]:
    """The rank, number, time and memory of each row's best variant. Those that fit rank first, by their time."""
    job, constants = shared
    *variants, is_valid = jnp.split(as_float(rows.variants), len(VARIANTS) + 1)
    layout = Layout(**dict(zip((*_PLAN_FIELDS, *VARIANTS), (*as_float(rows.plans), *variants), strict=True)))
    layout = layout._replace(**{name: np.full((1, 1), float(code)) for name, code in constants.variants})
    fabric = fabric_of(job.fabric, rows.numbers[:-2])
    job = dataclasses.replace(job, fabric=fabric.idealized() if job.assumptions.ideal_collectives else fabric)
    entries, (batch, allowed_bytes) = len(Sizes._fields), rows.numbers[-2:]
    sizes, kernels = Sizes(*rows.tables[:entries]), KernelTimes(*rows.tables[entries:])
    stage = stage_of(job, layout, batch)
    weights = stage_weights(job, layout, stage, sizes)
    # This keeps XLA from working out a transfer again for each variant.
    transfers = jax.tree.map(opaque, transfers_of(job, layout, stage, sizes, weights, stacked=False))
    time_s = sum(breakdown(job, layout, stage, weights, kernels, transfers))
    memory_bytes = sum(peak_memory(job, layout, stage, sizes, weights))
    rank = jnp.where(memory_bytes <= allowed_bytes, time_s, _UNFIT * memory_bytes)
    rank = jnp.where(is_valid, rank, jnp.inf).astype(jnp.float32)
    rank, time_s, memory_bytes = opaque(jnp.broadcast_arrays(rank, time_s, memory_bytes))
    variant = jnp.argmin(rank, axis=0, keepdims=True)
    rank, time_s, memory_bytes = (jnp.take_along_axis(each, variant, 0) for each in (rank, time_s, memory_bytes))
    return jnp.concatenate([rank, variant, time_s, memory_bytes], dtype=float)
