"""The fastest layout that fits, for each of many networks and GPUs of one job."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim.kernel import opaque
from jaxsim.search.devices import over_rows
from jaxsim.search.outcomes import Index, numbered
from jaxsim.topology import Fabric, Link
from jaxsim.topology.link import as_float
from jaxsim.training import Job, Layout
from jaxsim.training.iteration import Tables, plan_of
from jaxsim.training.layer import KernelTimes, Sizes, Split, kernel_times, layer_sizes
from jaxsim.training.layout import VARIANTS
from jaxsim.training.memory import peak_memory
from jaxsim.training.schedule import breakdown
from jaxsim.training.space import Grid
from jaxsim.training.stage import stage_of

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


class Candidates(NamedTuple):
    """Each design chooses among a run of the grid's plans."""

    grid: Grid
    first: Index
    count: Index


class _Rows(NamedTuple):
    """A row is one plan of one design."""

    plans: Int[Array, "fields rows"]
    variants: tuple[Int[Array, "variants rows"], ...]  # The fields of `VARIANTS`, and whether they are valid.
    tables: Float[Array, "entries rows"]
    network: Float[Array, "numbers rows"]
    limits: Float[Array, "2 rows"]  # The batch's size, and the bytes allowed.


def fabric_of(fabric: Fabric, network: Float[Array, "numbers designs"]) -> Fabric:
    each = Network(*network)
    return dataclasses.replace(
        fabric,
        **{name: getattr(each, name) for name in ("kind", "gpus", "hb_domain_size", "radix", "oversubscription")},
        hb=Link(each.hb_bandwidth, each.hb_latency),
        nic=Link(each.nic_bandwidth, each.nic_latency),
    )


def fastest_layouts(
    job: Job,
    candidates: Candidates,
    network: Float[np.ndarray, "numbers designs"],
    spec: dict[str, Any],
    allowed_bytes: Float[np.ndarray, " designs"],
) -> tuple[Layout, Float[np.ndarray, " designs"], Float[np.ndarray, " designs"]]:
    """Each design's layout, with its time and memory; its leanest if none fits. `spec` has the fields of `Gpu`."""
    (layouts, is_valid), first, count = candidates
    design, starts = np.arange(len(count)).repeat(count), count.cumsum() - count
    plan = np.arange(len(design)) + (first - starts)[design]
    plans = np.array([getattr(layouts, name)[plan] for name in _PLAN_FIELDS])
    variants = tuple(
        np.broadcast_to(values, is_valid.shape)[:, plan].astype(np.int8)
        for values in (*(getattr(layouts, name) for name in VARIANTS), is_valid)
    )
    tables = _tables(job, Layout(**dict(zip(_PLAN_FIELDS, plans, strict=True))), spec, design)
    limits = np.array([np.full(len(design), job.recipe.global_batch_size), allowed_bytes[design]])
    # What the rows already hold is blanked, so that every GPU, cluster size and batch size shares one compilation.
    recipe = dataclasses.replace(job.recipe, global_batch_size=1, gpu_memory_utilization=1.0)
    shared = dataclasses.replace(job, recipe=recipe, gpus=0, hardware=None)  # type: ignore[arg-type]
    rank, variant, time_s, memory_bytes = over_rows(
        _best_variants, shared, _Rows(plans, variants, tables, network[:, design], limits)
    )

    # As in `search`, a tie goes to the first variant and then to the first plan.
    order = rank.astype(np.float32).view(np.int32).astype(int) << 32 | variant.astype(int) << 24
    order |= np.arange(len(design)) - starts[design]
    row = starts + (np.minimum.reduceat(order, starts) & (2**24 - 1))
    chosen = {name: values[variant[row].astype(int), row] for name, values in zip(VARIANTS, variants, strict=False)}
    return Layout(**dict(zip(_PLAN_FIELDS, plans[:, row], strict=True)), **chosen), time_s[row], memory_bytes[row]


def _tables(job: Job, plans: Layout, spec: dict[str, Any], design: Index) -> Float[np.ndarray, "entries rows"]:
    """Sizes and kernel times, worked out once for each distinct split on each distinct GPU."""
    speeds = {name: values for name, values in spec.items() if name.endswith("_per_s") and np.ndim(values)}
    splits = [getattr(plans, name) for name in Split._fields]
    gpu = [numbered(list(speeds.values()), design[-1] + 1)[0][design]] if speeds else []
    numbers, examples = numbered(splits + gpu, len(design))
    spec = spec | {name: values[design[examples]] for name, values in speeds.items()}
    hardware = dataclasses.replace(
        job.hardware,
        flops_per_s={arithmetic: spec[f"{arithmetic}_flops_per_s"] for arithmetic in job.hardware.flops_per_s},
    )
    hardware = eqx.tree_at(
        lambda each: each.memory_bandwidth_bytes_per_s, hardware, np.asarray(spec["memory_bandwidth_bytes_per_s"])
    )
    job, split = dataclasses.replace(job, hardware=hardware), Split(*(each[examples].astype(int) for each in splits))
    sizes = layer_sizes(job, split)
    return np.array(np.broadcast_arrays(*sizes, *kernel_times(job, split, sizes)))[:, numbers]


def _best_variants(job: Job, rows: _Rows) -> Float[Array, "4 rows"]:
    """The rank, number, time and memory of each row's best variant. Those that fit rank first, by their time."""
    *variants, is_valid = map(as_float, rows.variants)
    layout = Layout(**dict(zip((*_PLAN_FIELDS, *VARIANTS), (*as_float(rows.plans), *variants), strict=True)))
    fabric = fabric_of(job.fabric, rows.network)
    job = dataclasses.replace(job, fabric=fabric.idealized() if job.assumptions.ideal_collectives else fabric)
    entries, (batch, allowed_bytes) = len(Sizes._fields), rows.limits
    tables = Tables(Sizes(*rows.tables[:entries]), KernelTimes(*rows.tables[entries:]), slice(None))  # type: ignore[arg-type]
    stage, sizes, kernels, weights, transfers = plan_of(job, layout, tables, stage_of(job, layout, batch))
    time_s = sum(breakdown(job, layout, stage, weights, kernels, transfers))
    memory_bytes = sum(peak_memory(job, layout, stage, sizes, weights))
    rank = jnp.where(memory_bytes <= allowed_bytes, time_s, _UNFIT * memory_bytes)
    rank = jnp.where(is_valid, rank, jnp.inf).astype(jnp.float32)
    rank, time_s, memory_bytes = opaque((rank, time_s, memory_bytes))
    variant = jnp.argmin(rank, axis=0, keepdims=True)
    rank, time_s, memory_bytes = (jnp.take_along_axis(each, variant, 0) for each in (rank, time_s, memory_bytes))
    return jnp.concatenate([rank, variant, time_s, memory_bytes], dtype=float)
