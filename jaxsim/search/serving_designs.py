"""Simulating many serving designs exactly."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import InputError
from jaxsim.event_loop.launch import batches_in_lockstep, chosen_devices
from jaxsim.search.at_capacity import TOO_SHORT, is_at_capacity, rate_limits, slo_limits_in, summary_at_capacity
from jaxsim.search.batches import in_batches, lanes_for
from jaxsim.search.devices import cores
from jaxsim.search.outcomes import Columns, Outcomes
from jaxsim.search.settings import LOAD, SETTINGS, SPEC, Settings, check_spec, flag, gpu_of, spec_fields
from jaxsim.search.study import Study
from jaxsim.serving import Deployment, Failure, serve
from jaxsim.serving.capacity import check_open_loop
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.flags import pool_of, pooled
from jaxsim.serving.launch_rules import launch_refusal
from jaxsim.serving.load import slo_of, trace_of, workload_of
from jaxsim.serving.operating_cost import OperatingCost, operating_cost_summary, per_resource
from jaxsim.serving.overload import at_once, copies_to_fill, is_behind, offered_rate
from jaxsim.serving.rate_search import saturated_rate
from jaxsim.serving.settings import replaced
from jaxsim.serving.slo_limits import SloLimits
from jaxsim.serving.statistics import Slo, Summary, ratio
from jaxsim.workload import Workload

_OF_TRACE = ("trace_block_size", "trace_columns", "trace_time_unit", "request_rate")
_LATENCIES = ("ttft", "tpot", "itl", "e2el")
_PACE = ("rate_scale", "max_concurrency")
_DEPLOYED = SETTINGS["serving"].keys() - {*LOAD, "goodput", "at_capacity"}
_Design = Mapping[str, Any]
_Key = tuple[tuple[str, Any], ...]


def with_ratios(summary: Summary, operating_cost: OperatingCost) -> Summary:
    """With the metrics that only a study has. Goodput per dollar is in requests, the others in requests a second."""
    ratios = {"tokens_per_s_per_user": ratio(1e3, summary["mean_tpot_ms"])}
    if "request_goodput" in summary:
        ratios |= per_resource("goodput", summary["request_goodput"], operating_cost)
    return summary | ratios


def _metrics(
    cluster: Cluster, operating_cost: OperatingCost, workload: Workload, slo: Slo | SloLimits | None
) -> Summary:
    if isinstance(slo, SloLimits):
        summary = summary_at_capacity(cluster, operating_cost, workload, slo)
    else:  # A derivative only steers a search here, so one whose log overflows must not end it.
        result = serve(cluster, workload, slo, may_overflow=False)
        summary = result.summary | {"failures": jnp.bincount(result.failure, length=len(Failure))}
        summary["saturated_rate"] = saturated_rate(result)  # It means something if all were sent at once.
    return with_ratios(summary | operating_cost_summary(operating_cost, summary["output_throughput"]), operating_cost)


def _pool_of(settings: Settings) -> Deployment:
    """With its GPU's figures changed in such a way that nothing is traced again."""
    spec = {name: settings.pop(name) for name in SPEC if name in settings}
    if not spec:
        return pool_of(settings)
    if "gpu" not in settings:
        raise InputError(f"Changing {', '.join(map(flag, spec))} needs a gpu. A cost file holds only for its own.")
    gpu = gpu_of(settings["gpu"])
    for name, value in spec.items():
        check_spec(gpu, name, value)
    fields = spec_fields(gpu, spec)
    settings["gpu"] = dataclasses.replace(gpu, memory_bytes=fields.pop("memory_bytes", gpu.memory_bytes))
    speeds = {field.removesuffix("_per_s").removesuffix("_bytes"): rate for field, rate in fields.items() if rate}
    if speeds:
        settings["use_profile"] = False  # A profile cannot follow a speed.
    # Once the KV cache is sized, memory matters no more.
    return replaced(pool_of(settings).replace(**speeds), {("hardware", "gpu"): gpu})


def _place(metric: str) -> int:
    """Counts and rates come first in a table, and then the latencies, each with its statistics together."""
    return next((place for place, name in enumerate(_LATENCIES, 1) if metric.endswith(f"_{name}_ms")), 0)


class ServingDesigns:
    """Designs that differ only in their load share a deployment, and those that differ only in pace, requests."""

    def __init__(self, study: Study, expected: int) -> None:
        self.study, self.lanes = study, lanes_for(expected)
        self.least = max(cores(), len(chosen_devices()) * (self.lanes if batches_in_lockstep() else 1))
        self.most = max(512 * cores(), 4 * self.least)
        self._rate_limits = rate_limits(study) if is_at_capacity(study) else None
        self._deployment = functools.lru_cache(4096)(self._new_deployment)
        self._cluster = functools.lru_cache(1024)(self._new_cluster)
        self._launch_refusal = functools.lru_cache(4096)(self._new_launch_refusal)
        self._sustainable: dict[tuple[_Key, _Key, int], float] = {}  # By engine, load and copies of it.
        self._trace = functools.cache(trace_of)
        self._requests = functools.lru_cache(8)(self._new_requests)
        self._engine = [name for name in study.variables if name not in LOAD and name != "goodput"]
        self._load = [name for name in study.variables if name in LOAD and name not in _PACE]
        if "gpu" in study.variables and study.by_gpu.keys() & LOAD:
            self._load.append("gpu")
        # A load that no design can have is a mistake in the study.
        if not self._load and not study.by_gpu.keys() & LOAD:
            self._requests(())
        for trace in study.values("trace"):
            if isinstance(trace, str) and not study.variables.keys() & _OF_TRACE:
                self._trace(study.resolved("trace", trace), *map(study.fixed.get, _OF_TRACE))

    def __call__(self, designs: Columns, count: int) -> Outcomes:
        outcomes = Outcomes(count)
        columns = {name: values.tolist() for name, values in designs.items()}
        rows: list[_Design] = [{name: values[row] for name, values in columns.items()} for row in range(count)]
        for index, metrics in in_batches(_metrics, self._calls(rows, outcomes), count, self.lanes):
            if isinstance(metrics, InputError):
                outcomes.refuse(index, str(metrics))
                continue
            for row, failures in zip(index, metrics.pop("failures").tolist(), strict=True):
                if causes := [
                    f"{failures[cause]:,} as {cause.reason}" for cause in Failure if cause and failures[cause]
                ]:
                    outcomes.refuse([row], f"Requests failed: {', '.join(causes)}.")
            if "is_steady" in metrics:
                outcomes.refuse(np.array(index)[~metrics.pop("is_steady")], TOO_SHORT)
            metrics.pop("saturated_rate", None)
            for name in filter(_place, metrics):  # vLLM's 0 for the latency of no requests would sort as the best.
                metrics[name][metrics["completed"] == 0] = np.nan
            metrics["overloaded"] = np.zeros(len(index), bool)
            outcomes.record(index, {name: metrics[name] for name in sorted(metrics, key=_place)})
        if self._rate_limits is None and outcomes.metrics:
            outcomes.metrics["overloaded"][self._overloaded(rows, outcomes)] = True
        return outcomes

    def build(self, design: Mapping[str, Any]) -> tuple[Any, Workload, Slo | None]:
        return self._deployment(_key(design, self._engine)), *self._load_of(design)

    def call(self, design: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """The pure function that gives a design's metrics, and its arguments."""
        tables, (workload, slo) = self._cluster(_key(design, self._engine)), self._load_of(design)
        if self._rate_limits is None:
            return _metrics, (*tables, workload, slo)
        check_open_loop(workload)
        return _metrics, (*tables, workload, slo_limits_in(self._rate_limits, slo))

    def _calls(self, designs: list[_Design], outcomes: Outcomes) -> Iterator[tuple[int, Any]]:
        for row, design in enumerate(designs):
            try:
                arguments = self.call(design)[1]
            except InputError as error:
                outcomes.refuse([row], str(error))
                continue
            if refusal := self._launch_refusal(_key(design, self._engine)):
                outcomes.refuse([row], refusal)
            yield row, arguments

    def _overloaded(self, designs: list[_Design], outcomes: Outcomes) -> list[int]:
        """As `saturation` finds it. Only the designs that fell behind are run again, with all requests sent at once."""
        completed, throughput = (outcomes.metrics[name] for name in ("completed", "request_throughput"))
        offered = {}
        for row in np.flatnonzero(outcomes.has_metrics).tolist():
            rate = offered_rate(self._load_of(designs[row])[0], completed[row])
            if rate and is_behind(throughput[row], rate):
                offered[row] = rate
        for fills_batches in False, True:  # The first understates the rate, but has nothing new to compile.
            rates = self._sustainable_rates([designs[row] for row in offered], fills_batches)
            offered = {row: rate for (row, rate), most in zip(offered.items(), rates, strict=True) if rate > most}
        return list(offered)

    def _sustainable_rates(self, designs: list[_Design], fills_batches: bool) -> list[float]:
        keys, missing = [], {}
        for design in designs:
            cluster, _, workload, _ = self.call(design)[1]
            copies = copies_to_fill(cluster, workload) if fills_batches else 1
            keys.append((_key(design, self._engine), _key(design, self._load), copies))
            if keys[-1] not in self._sustainable:
                missing[keys[-1]] = design

        def calls() -> Iterator[tuple[int, Any]]:
            for number, ((_, _, copies), design) in enumerate(missing.items()):
                cluster, operating_cost, workload, slo = self.call(design)[1]
                yield number, (cluster, operating_cost, at_once(workload, copies), slo)

        numbered = list(missing)
        for index, metrics in in_batches(_metrics, calls(), len(missing), self.lanes):
            if isinstance(metrics, InputError):
                raise metrics
            self._sustainable |= {numbered[n]: rate for n, rate in zip(index, metrics["saturated_rate"], strict=True)}
        return [self._sustainable[key] for key in keys]

    def _new_launch_refusal(self, key: _Key) -> str:
        """A missing price is no fault of one design, so it stops a study that needs it."""
        deployment = self._deployment(key)
        for pool, setting in itertools.product(deployment.pools, ("gpu_usd_per_hour", "gpu_power_w")):
            if getattr(pool.prices, setting) is None:
                self.study.check_does_without(setting, pool.hardware.gpu.name)
        return launch_refusal(deployment)

    def _load_of(self, design: Mapping[str, Any]) -> tuple[Workload, Slo | None]:
        settings = self.study.settings(design, (*_PACE, "goodput"))
        slo = slo_of(settings.pop("goodput", None))
        return workload_of(self._requests(_key(design, self._load)), **settings), slo

    def _new_deployment(self, key: _Key) -> Any:
        return pooled(self.study.settings(dict(key), _DEPLOYED), _pool_of, also_of_the_gpu=SPEC)

    def _new_cluster(self, key: _Key) -> tuple[Cluster, OperatingCost]:
        deployment = self._deployment(key)
        return jax.device_get((deployment.cluster(), deployment.upkeep()))

    def _new_requests(self, key: _Key) -> Workload:
        load = self.study.settings(dict(key), LOAD.keys() - _PACE)
        if self._rate_limits is not None and "trace" not in load:
            load.setdefault("request_rate", 1.0)
        if isinstance(load.get("trace"), Path):
            load["trace"] = self._trace(load["trace"], *(load.pop(name, None) for name in _OF_TRACE))
        return workload_of(**load)


def _key(design: Mapping[str, Any], names: list[str]) -> _Key:
    return tuple((name, design[name]) for name in names)
