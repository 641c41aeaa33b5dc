"""The metrics of many training designs, worked out in columns, without a Python object for each design."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from jaxsim.arrays import as_float
from jaxsim.errors import InputError
from jaxsim.event_loop import on_chosen_device
from jaxsim.search.devices import cores, map_rows, threads
from jaxsim.search.layout_choice import Candidates, Network, PackedGrid, best_layouts
from jaxsim.search.results import (
    Columns,
    DesignResults,
    Index,
    constant_column,
    factorize_rows,
    group_rows,
    is_constant,
)
from jaxsim.search.settings import (
    GPU_PRICES,
    JOB,
    LAYOUT_FIELDS,
    NETWORK,
    PRICES,
    SPEC,
    Settings,
    check_spec,
    chosen,
    spec_fields,
)
from jaxsim.search.study import Study
from jaxsim.specs import load_gpu
from jaxsim.specs.units import GIB
from jaxsim.topology import FABRICS, Fabric, Prices, bill_of_materials, make_prices
from jaxsim.topology.bill import check_price
from jaxsim.topology.fabric import check_sizes, checked_link
from jaxsim.training import RECOMPUTE, Job, training_job
from jaxsim.training.iteration import flops_utilization
from jaxsim.training.layer import Split
from jaxsim.training.layer_costs import layer_costs
from jaxsim.training.layout import MEMORY_OPTIONS
from jaxsim.training.layout_search import does_not_fit
from jaxsim.training.recipe import check_choice
from jaxsim.training.space import code_of, layout_grids

# Designs that differ only in these share a job, and a pass through compiled code.
_COLUMN_SETTINGS = (*NETWORK, "fabric", *PRICES, *SPEC, *LAYOUT_FIELDS)
_MAIN_CHOICES = ("tensor_parallel_size", "micro_batch_size", "interleave")  # With these given, few layouts are left.
_TASK_LAYOUTS = 2**17  # The base layouts that one thread takes at a time.
_JobKey = tuple[tuple[str, Any], ...]  # The other variables, each with its value.


class TrainingSetup(NamedTuple):
    """One training design, as the objects that `search` and `bill_of_materials` take."""

    job: Job
    layout: Settings  # The fields of `Layout` that the design fixes.
    prices: Prices


class _Searches(NamedTuple):
    """The layouts of several searches of one job, which differ in the fields that they fix."""

    grid: PackedGrid
    costs: Float[np.ndarray, "entries splits"] | None
    lengths: Index  # How many base layouts each search has,
    refusals: np.ndarray  # and why, if none.


class _Task(NamedTuple):
    designs: Index
    candidates: Candidates


class _TaskResult(NamedTuple):
    designs: Index
    metrics: Columns
    fits: Bool[np.ndarray, " designs"]
    reasons: np.ndarray  # Of those that do not fit.


class TrainingEvaluator:
    """The training half of `Evaluator`. It searches whatever each design leaves open of the layout."""

    def __init__(self, study: Study) -> None:
        self.study = study
        has_few_layouts = all(study.values(name) for name in _MAIN_CHOICES)
        self.min_batch, self.max_batch = cores(), 2**18 if has_few_layouts else 2**11 * cores()
        self._job = functools.lru_cache(256)(self._new_job)
        self._searches = functools.lru_cache(32)(self._new_searches)
        self._known_costs: dict[_JobKey, dict[bytes, np.ndarray]] = {}
        self._speeds_vary = any(name.endswith(("tflops", "memory_bandwidth")) for name in study.variables)

    def __call__(self, designs: Columns, count: int) -> DesignResults:
        results = DesignResults(count)
        of_the_job = [name for name in designs if name not in _COLUMN_SETTINGS]
        for index in group_rows([designs[name] for name in of_the_job], count):
            key = tuple((name, designs[name][index[0]]) for name in of_the_job)
            try:
                job = self._job(key)
            except InputError as error:
                results.refuse(index, str(error))
                continue
            if not (job.hardware.gpu.power_w or self.study.values("gpu_power_w")):
                self.study.check_does_without("gpu_power_w", job.hardware.gpu.name)
            fixed = _defaults(job) | self.study.settings(dict(key), {*_COLUMN_SETTINGS} - SPEC.keys())
            columns = {name: constant_column(value, count) for name, value in fixed.items()} | designs
            _check_columns(job, chosen(columns, _COLUMN_SETTINGS), index, results)
            tasks = list(self._tasks(key, columns, index[~results.has_reason[index]], results))
            for done in threads().map(on_chosen_device(functools.partial(_run_task, job, columns)), tasks):
                results.record(done.designs[done.fits], {name: each[done.fits] for name, each in done.metrics.items()})
                results.refuse(done.designs[~done.fits], done.reasons)
        return results

    def build(self, design: Mapping[str, Any]) -> TrainingSetup:
        settings = self.study.settings(design)
        layout = {field: settings[name] for name, field in LAYOUT_FIELDS.items() if name in settings}
        prices = chosen(settings, PRICES.keys() - GPU_PRICES.keys())
        return TrainingSetup(_job_of(settings), layout, make_prices(**prices))

    def _new_job(self, key: _JobKey) -> Job:
        settings = self.study.settings(dict(key), (JOB.keys() - _COLUMN_SETTINGS) | SPEC.keys())
        return _job_of(settings | {"hb_domain_size": 1})  # Each design has its own, and 1 divides any cluster.

    def _new_searches(self, key: _JobKey, domain: int, count: int, fields: tuple[str, ...], codes: bytes) -> _Searches:
        """`codes` has each search's value of each of the fixed `fields`, as bytes so that it can be hashed."""
        fixed = dict(zip(fields, np.frombuffer(codes, int).reshape(-1, count), strict=True))
        grids = layout_grids(self._job(key).replace(hb_domain_size=domain), fixed, count)
        grid = PackedGrid.of(grids.grid)
        return _Searches(
            grid,
            costs=None if self._speeds_vary or not len(grids.search) else self._costs(key, grid.splits),
            lengths=np.bincount(grids.search, minlength=count),
            refusals=np.array([grids.refusals.get(number) for number in range(count)], object),
        )

    def _costs(self, key: _JobKey, splits: np.ndarray) -> Float[np.ndarray, "entries splits"]:
        """A pack takes tens of milliseconds however few the splits, so each is priced only once."""
        known, names = self._known_costs.setdefault(key, {}), [split.tobytes() for split in splits.T]
        if not known.keys() >= set(names):
            known.update(zip(names, layer_costs(self._job(key), Split(*splits)).stacked().T, strict=True))
        return np.stack([known[name] for name in names], axis=1)

    def _tasks(self, key: _JobKey, columns: Columns, index: Index, results: DesignResults) -> Iterator[_Task]:
        """Designs with their candidate layouts, in even parts. The designs that have none are refused."""
        if not len(index):
            return
        given = {field: columns[name] for name, field in LAYOUT_FIELDS.items() if name in columns}
        fixed = self.study.fixed
        fixed_options = tuple((name, code_of(name, fixed[name])) for name in MEMORY_OPTIONS if name in fixed)
        waiting = [index[group] for group in group_rows([columns["hb_domain_size"][index]], len(index))]
        while waiting:
            index = waiting.pop()
            varying = [values[index] for values in given.values() if not is_constant(values)]
            search, examples = factorize_rows(varying, len(index))
            codes = np.array([_codes(field, values[index[examples]]) for field, values in given.items()], int)
            domain = int(columns["hb_domain_size"][index[0]])
            try:
                grid, costs, lengths, refusals = self._searches(
                    key, domain, len(examples), tuple(given), codes.tobytes()
                )
            except InputError as error:  # Too many layouts to list at once.
                if len(examples) == 1:
                    results.refuse(index, str(error))
                else:
                    waiting += [index[search < len(examples) // 2], index[search >= len(examples) // 2]]
                continue
            has_none = lengths[search] == 0
            results.refuse(index[has_none], refusals[search[has_none]])
            index, search = index[~has_none], search[~has_none]
            if not len(index):
                continue
            first, length = (lengths.cumsum() - lengths)[search], lengths[search]
            for part in np.array_split(np.arange(len(index)), min(-(-length.sum() // _TASK_LAYOUTS), len(index))):
                yield _Task(index[part], Candidates(grid, costs, fixed_options, first[part], length[part]))


def _job_of(settings: Settings) -> Job:
    given = chosen(settings, JOB)
    gpu, spec = load_gpu(given["gpu"]), chosen(settings, SPEC)
    for name, value in spec.items():
        check_spec(gpu, name, value)
    power_w = settings.get("gpu_power_w", gpu.power_w)
    given["gpu"] = dataclasses.replace(gpu, power_w=power_w, **spec_fields(gpu, spec))
    return training_job(**given)


def _defaults(job: Job) -> Settings:
    """The network and the watts of a design that does not set them."""
    gpu = job.hardware.gpu
    defaults: Settings = {name: float(value) for name, value in Network.of(job.fabric)._asdict().items()}
    defaults |= {
        "fabric": FABRICS[int(job.fabric.kind)],
        "hb_domain_size": min(gpu.hb_domain_size, job.gpus),
        "radix": int(job.fabric.radix),
    }
    if gpu.power_w:
        defaults["gpu_power_w"] = gpu.power_w
    return defaults


def _check_columns(job: Job, columns: Columns, index: Index, results: DesignResults) -> None:
    """Refuse designs by the checks that a single one gets, which are made on only a few of the values."""

    def check(name: str, value: Any) -> None:
        link, _, part = name.partition("_")
        if name in LAYOUT_FIELDS:
            code_of(LAYOUT_FIELDS[name], value)
        elif name in SPEC:
            check_spec(job.hardware.gpu, name, value)
        elif name in PRICES:
            check_price(name, value)
        elif name == "fabric":
            check_choice("--fabric", value, FABRICS)
        elif part == "bandwidth":
            checked_link(link, value, None, usual_bytes_per_s=1.0, usual_s=0.0)
        elif part == "latency":
            checked_link(link, None, value, usual_bytes_per_s=1.0, usual_s=0.0)

    for name, values in columns.items():
        results.check(index, values, functools.partial(check, name))
    domains, radixes = columns["hb_domain_size"], columns["radix"]
    for group in group_rows([values[index] for values in (domains, radixes) if not is_constant(values)], len(index)):
        alike: np.ndarray = index[group]
        first = int(alike[0])
        sizes = job.gpus, domains.item(first), radixes.item(first)
        results.check(alike, columns["oversubscription"], functools.partial(check_sizes, *sizes))


def _codes(field: str, values: np.ndarray) -> np.ndarray:
    return np.array([code_of(field, value) for value in values]) if values.dtype == object else values


def _run_task(job: Job, columns: Columns, task: _Task) -> _TaskResult:
    index, gpu = task.designs, job.hardware.gpu
    gpu_fields = vars(gpu) | spec_fields(gpu, {name: columns[name][index] for name in SPEC if name in columns})
    limit_bytes = np.broadcast_to(gpu_fields["memory_bytes"] * job.recipe.gpu_memory_utilization, len(index))
    numbers = {name: columns[name][index] for name in Network._fields}
    numbers["fabric"] = sum(place * (numbers["fabric"] == kind) for place, kind in enumerate(FABRICS))
    network = np.array(Network(**numbers))
    layouts, time_s, memory_bytes = best_layouts(job, task.candidates, network, gpu_fields, as_float(limit_bytes))

    peak_flops_per_s = as_float(gpu_fields[f"{job.recipe.precision}_flops_per_s"])
    on_its_gpus = dataclasses.replace(job.traced(), peak_flops_per_s=peak_flops_per_s)
    mfu, hfu = flops_utilization(on_its_gpus, layouts.recompute, time_s)
    metrics = {"iteration_s": time_s, "tokens_per_s": job.tokens / time_s, "mfu": mfu, "hfu": hfu}
    metrics["memory_gib"] = memory_bytes / GIB
    metrics |= _bills(job.fabric, network, {name: columns[name][index] for name in PRICES if name in columns})
    metrics |= {name: getattr(layouts, field).astype(int) for name, field in LAYOUT_FIELDS.items()}
    metrics["recompute"] = np.array(RECOMPUTE, object)[layouts.recompute]
    metrics["sequence_parallel"] = layouts.sequence_parallel.astype(bool)

    fits = memory_bytes <= limit_bytes
    needed_gib, allowed_gib = (np.round(size[~fits] / GIB, 1) for size in (memory_bytes, limit_bytes))
    reason, examples = factorize_rows([needed_gib, allowed_gib], len(needed_gib))
    reasons = np.array([does_not_fit(job, needed_gib[row], allowed_gib[row]) for row in examples], object)
    return _TaskResult(index, metrics, fits, reasons[reason])


def cluster_metrics(
    fabric: Fabric, prices: Prices, gpu_w: ArrayLike | None, gpu_usd: ArrayLike | None
) -> dict[str, Any]:
    """Dollars to buy and watts to run, elementwise and differentiably. The totals need a GPU's price and watts."""
    bill = bill_of_materials(fabric, prices)
    metrics = {
        "network_cost_usd": bill.total_cost_usd,
        "network_power_w": bill.total_power_w,
        "nic_cost_usd": bill.cost_usd,
        "nic_power_w": bill.power_w,
        "hb_cost_usd": bill.hb_cost_usd,
        "hb_power_w": bill.hb_power_w,
        "switches": bill.switches,
        "transceivers": bill.transceivers,
    }
    if gpu_usd is not None:
        metrics["total_cost_usd"] = bill.total_cost_usd + fabric.gpus * gpu_usd
    if gpu_w is not None:
        metrics["total_power_w"] = bill.total_power_w + fabric.gpus * jnp.asarray(gpu_w)
    return metrics


def _bills(fabric: Fabric, network: Float[np.ndarray, "numbers designs"], prices: Columns) -> Columns:
    """The `cluster_metrics` of each design."""
    inputs = network, {name: values[None] for name, values in prices.items()}
    bills = map_rows(_bill_rows, fabric, lambda index: jax.tree.map(lambda x: x[:, index], inputs), network.shape[1])
    metrics = {name: values[0] for name, values in bills.items()}
    return metrics | {name: np.rint(metrics[name]).astype(int) for name in ("switches", "transceivers")}


def _bill_rows(fabric: Fabric, rows: tuple[Any, dict[str, Any]]) -> dict[str, Any]:
    network, price_rows = rows
    prices = {name: row[0] for name, row in price_rows.items()}
    gpu_w, gpu_usd = prices.pop("gpu_power_w", None), prices.pop("gpu_usd", None)
    metrics = cluster_metrics(Network(*network).applied_to(fabric), Prices(**prices), gpu_w, gpu_usd)
    return {name: values[None] for name, values in metrics.items()}
