"""Timing many training designs exactly, without a Python object for each."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxsim.errors import InputError
from jaxsim.event_loop import on_chosen_device
from jaxsim.search.devices import cores, over_rows, threads
from jaxsim.search.layout_choice import Candidates, Network, fabric_of, fastest_layouts, plans_of, tables_of
from jaxsim.search.outcomes import Columns, Index, Outcomes, groups, numbered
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
    gpu_of,
    spec_fields,
)
from jaxsim.search.study import Study
from jaxsim.search.training_columns import check_columns, whole_columns
from jaxsim.specs.units import GIB
from jaxsim.topology import FABRICS, Fabric, Prices, bill_of_materials, make_prices
from jaxsim.training import RECOMPUTE, Job, training_job
from jaxsim.training.iteration import utilizations
from jaxsim.training.layout import VARIANTS
from jaxsim.training.recipe import overlap_of
from jaxsim.training.search import too_large
from jaxsim.training.space import code_of, layout_cases

# Designs that differ only in these share a job, and a pass through compiled code.
_COLUMNS = (*NETWORK, "fabric", *PRICES, *SPEC, *LAYOUT_FIELDS)
_MAIN_CHOICES = ("tensor_parallel_size", "micro_batch_size", "interleave")  # With these, few layouts are left.
_TASK_PLANS = 2**17  # That one thread takes at a time.


def job_of(settings: Settings) -> Job:
    """From `Study.settings`."""
    given = chosen(settings, JOB)
    if "overlap" in given:
        given["overlap"] = overlap_of(given["overlap"])
    gpu, spec = gpu_of(given["gpu"]), chosen(settings, SPEC)
    for name, value in spec.items():
        check_spec(gpu, name, value)
    power_w = settings.get("gpu_power_w", gpu.power_w)
    given["gpu"] = dataclasses.replace(gpu, power_w=power_w, **spec_fields(gpu, spec))
    return training_job(**given)


def layout_settings(settings: Settings) -> Settings:
    """Those that `search` and `valid_layouts` take, under their names there."""
    return {field: settings[name] for name, field in LAYOUT_FIELDS.items() if name in settings}


def prices_of(settings: Settings) -> Prices:
    return make_prices(**chosen(settings, PRICES.keys() - GPU_PRICES.keys()))


def cluster_metrics(
    fabric: Fabric, prices: Prices, gpu_w: ArrayLike | None, gpu_usd: ArrayLike | None
) -> dict[str, Any]:
    """Dollars to buy and watts to run, elementwise and differentiably. The totals need a GPU's price and watts."""
    bill = bill_of_materials(fabric, prices)
    total = {} if gpu_usd is None else {"total_cost_usd": bill.total_cost_usd + fabric.gpus * gpu_usd}
    if gpu_w is not None:
        total["total_power_w"] = bill.total_power_w + fabric.gpus * jnp.asarray(gpu_w)
    return total | {
        "network_cost_usd": bill.total_cost_usd,
        "network_power_w": bill.total_power_w,
        "nic_cost_usd": bill.cost_usd,
        "nic_power_w": bill.power_w,
        "hb_cost_usd": bill.hb_cost_usd,
        "hb_power_w": bill.hb_power_w,
        "switches": bill.switches,
        "transceivers": bill.transceivers,
    }


def _bill(shared: Fabric, rows: tuple[Any, dict[str, Any]]) -> dict[str, Any]:
    network, prices = rows[0], {name: row[0] for name, row in rows[1].items()}
    gpu_w, gpu_usd = prices.pop("gpu_power_w", None), prices.pop("gpu_usd", None)
    metrics = cluster_metrics(fabric_of(shared, network), Prices(**prices), gpu_w, gpu_usd)
    return {name: values[None] for name, values in metrics.items()}


class TrainingDesigns:
    def __init__(self, study: Study) -> None:
        self.study = study
        is_given = all(study.values(name) for name in _MAIN_CHOICES)
        self.least, self.most = cores(), 2**18 if is_given else 2**11 * cores()
        self._job = functools.lru_cache(256)(self._new_job)
        self._cases = functools.lru_cache(32)(self._new_cases)
        self._known_tables: dict[Any, dict[bytes, np.ndarray]] = {}
        self._speeds_vary = any(name.endswith(("tflops", "memory_bandwidth")) for name in study.variables)

    def __call__(self, designs: Columns, count: int) -> Outcomes:
        outcomes = Outcomes(count)
        shaping = [name for name in designs if name not in _COLUMNS]
        for index in groups([designs[name] for name in shaping], count):
            key = tuple((name, designs[name][index[0]]) for name in shaping)
            try:
                job = self._job(key)
            except InputError as error:
                outcomes.refuse(index, str(error))
                continue
            if not (job.hardware.gpu.power_w or self.study.values("gpu_power_w")):
                self.study.check_does_without("gpu_power_w", job.hardware.gpu.name)
            columns = whole_columns(job, self.study.settings(dict(key), {*_COLUMNS} - SPEC.keys()), designs, count)
            check_columns(job, chosen(columns, _COLUMNS), index, outcomes)
            tasks = self._tasks(key, columns, index[~outcomes.has_reason[index]], outcomes)
            evaluate = on_chosen_device(functools.partial(_evaluate, job, columns))
            for done, metrics, fits, reasons in threads().map(evaluate, list(tasks)):
                outcomes.record(done[fits], {name: values[fits] for name, values in metrics.items()})
                outcomes.refuse(done[~fits], reasons)
        return outcomes

    def build(self, design: Mapping[str, Any]) -> tuple[Job, Settings, Prices]:
        settings = self.study.settings(design)
        return job_of(settings), layout_settings(settings), prices_of(settings)

    def _new_job(self, key: Any) -> Job:
        return job_of(self.study.settings(dict(key), (JOB.keys() - _COLUMNS) | SPEC.keys()) | {"hb_domain_size": 1})

    def _new_cases(self, key: Any, domain: int, count: int, fields: tuple[str, ...], codes: bytes) -> Any:
        fixed = dict(zip(fields, np.frombuffer(codes, int).reshape(-1, count), strict=True))
        grid, case, refusals = layout_cases(self._job(key).replace(hb_domain_size=domain), fixed, count)
        plans = plans_of(grid)
        tables = None if self._speeds_vary or not len(case) else self._tables(key, plans.splits)
        reasons = np.array([refusals.get(number) for number in range(count)], object)
        return plans, tables, np.bincount(case, minlength=count), reasons

    def _tables(self, key: Any, splits: np.ndarray) -> np.ndarray:
        """A pack takes tens of milliseconds however few the splits, so each is priced only once."""
        known, names = self._known_tables.setdefault(key, {}), [split.tobytes() for split in splits.T]
        if not known.keys() >= set(names):
            known.update(zip(names, tables_of(self._job(key), splits).T, strict=True))
        return np.stack([known[name] for name in names], axis=1)

    def _tasks(
        self, key: Any, columns: Columns, index: Index, outcomes: Outcomes
    ) -> Iterator[tuple[Index, Candidates]]:
        """Designs with their candidate layouts, in even parts. The designs that have none are refused."""
        given = {field: columns[name] for name, field in LAYOUT_FIELDS.items() if name in columns}
        if not len(index):
            return
        constants = tuple(
            (name, code_of(name, self.study.fixed[name])) for name in VARIANTS if name in self.study.fixed
        )
        waiting = [index[group] for group in groups([columns["hb_domain_size"][index]], len(index))]
        while waiting:
            index = waiting.pop()
            case, examples = numbered([values[index] for values in given.values() if values.strides[0]], len(index))
            codes = [_codes(field, values[index[examples]]) for field, values in given.items()]
            domain = int(columns["hb_domain_size"][index[0]])
            try:
                plans, tables, counts, refusals = self._cases(
                    key, domain, len(examples), tuple(given), np.array(codes, int).tobytes()
                )
            except InputError as error:  # Too many layouts to list at once.
                if len(examples) == 1:
                    outcomes.refuse(index, str(error))
                else:
                    waiting += [index[case < len(examples) // 2], index[case >= len(examples) // 2]]
                continue
            has_none = counts[case] == 0
            outcomes.refuse(index[has_none], refusals[case[has_none]])
            index, case = index[~has_none], case[~has_none]
            parts = min(-(-counts[case].sum() // _TASK_PLANS), len(index))
            for part in np.array_split(np.arange(len(index)), parts) if parts else []:
                yield (
                    index[part],
                    Candidates(plans, tables, constants, (counts.cumsum() - counts)[case[part]], counts[case[part]]),
                )


def _codes(field: str, values: np.ndarray) -> np.ndarray:
    return np.array([code_of(field, value) for value in values]) if values.dtype == object else values


def _evaluate(job: Job, columns: Columns, task: tuple[Index, Candidates]) -> tuple[Index, Columns, Any, Any]:
    """The designs, their metrics, which of them fit in memory, and the others' reasons."""
    index, candidates = task
    gpu = job.hardware.gpu
    spec = vars(gpu) | spec_fields(gpu, {name: columns[name][index] for name in SPEC if name in columns})
    allowed_bytes = np.broadcast_to(spec["memory_bytes"] * job.recipe.gpu_memory_utilization, len(index))
    kinds = sum(place * (columns["fabric"][index] == kind) for place, kind in enumerate(FABRICS))
    network = np.array([kinds, np.full(len(index), job.gpus), *(columns[name][index] for name in Network._fields[2:])])
    layouts, time_s, memory_bytes = fastest_layouts(job, candidates, network, spec, allowed_bytes)

    prices = {name: columns[name][None, index] for name in PRICES if name in columns}
    bill = over_rows(_bill, job.fabric, lambda part: jax.tree.map(lambda x: x[:, part], (network, prices)), len(index))
    bill = {name: values[0] for name, values in bill.items()}
    mfu, hfu = utilizations(job, layouts.recompute, time_s * spec[f"{job.recipe.precision}_flops_per_s"])
    metrics = {"iteration_s": time_s, "tokens_per_s": job.tokens / time_s, "mfu": mfu, "hfu": hfu}
    metrics |= {"memory_gib": memory_bytes / GIB} | bill
    metrics |= {name: np.rint(bill[name]).astype(int) for name in ("switches", "transceivers")}
    metrics |= {name: getattr(layouts, field).astype(int) for name, field in LAYOUT_FIELDS.items()}
    metrics["recompute"] = np.array(RECOMPUTE, object)[layouts.recompute]
    metrics["sequence_parallel"] = layouts.sequence_parallel.astype(bool)

    fits = memory_bytes <= allowed_bytes
    sizes_gib = [np.round(size[~fits] / GIB, 1) for size in (memory_bytes, allowed_bytes)]
    numbers, examples = numbered(sizes_gib, len(sizes_gib[0]))
    reasons = np.array([too_large(job, *(size[row] for size in sizes_gib)) for row in examples], object)
    return index, metrics, fits, reasons[numbers]
