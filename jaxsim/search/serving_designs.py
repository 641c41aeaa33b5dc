"""Simulating many serving designs exactly."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.errors import InputError
from jaxsim.kernel.launch import batches_in_lockstep
from jaxsim.search.batches import in_batches, lanes_for
from jaxsim.search.devices import cores
from jaxsim.search.outcomes import Columns, Outcomes
from jaxsim.search.settings import (
    ENGINE,
    LOAD,
    PREFILL,
    SETTINGS,
    SPEC,
    Settings,
    check_spec,
    chosen,
    gpu_of,
    spec_fields,
)
from jaxsim.search.study import Study
from jaxsim.serving import Failure, deploy, serve
from jaxsim.serving.cluster import Cluster, Pool
from jaxsim.serving.load import slo_of, trace_of, workload_of
from jaxsim.serving.statistics import Slo, ratio
from jaxsim.workload import Workload

_OF_TRACE = ("trace_block_size", "trace_columns", "trace_time_unit", "request_rate")
_PACE = ("rate_scale", "max_concurrency")
_DEPLOYED = SETTINGS["serving"].keys() - {*LOAD, "goodput"}
_Key = tuple[tuple[str, Any], ...]


def deployment_of(settings: Settings) -> Any:
    """From `Study.settings`."""
    if any(name.startswith(PREFILL) for name in settings):
        raise InputError("A prefill pool is not modelled.")
    engine, spec = chosen(settings, ENGINE), chosen(settings, SPEC)
    if not spec:
        return deploy(**engine)
    if "gpu" not in engine:
        raise InputError(f"Changing a GPU's {', '.join(spec)} needs a gpu. A cost file holds for its own.")
    gpu = gpu_of(engine["gpu"])
    for name, value in spec.items():
        check_spec(gpu, name, value)
    fields = spec_fields(gpu, spec)
    speeds = {
        field.removesuffix("_per_s").removesuffix("_bytes"): fields.pop(field)
        for field in list(fields)
        if field.endswith("_per_s")
    }
    engine["gpu"] = dataclasses.replace(gpu, **fields)
    if not speeds:
        return deploy(**engine)
    # A profile cannot follow a speed.
    return deploy(**engine | {"use_profile": False}).replace(**{name: rate for name, rate in speeds.items() if rate})


def _metrics(cluster: Cluster, workload: Workload, slo: Slo | None) -> dict[str, jax.Array]:
    result = serve(cluster, workload, slo)
    summary = result.summary | {"tokens_per_s_per_user": ratio(1e3, result.summary["mean_tpot_ms"])}
    return summary | {"failures": jnp.bincount(result.failure, length=len(Failure))}


class ServingDesigns:
    """Designs that differ only in their load share a deployment, and those that differ only in pace, requests."""

    def __init__(self, study: Study, expected: int) -> None:
        self.study, self.lanes = study, lanes_for(expected)
        self.least = max(cores(), jax.local_device_count() * (self.lanes if batches_in_lockstep() else 1))
        self.most = max(512 * cores(), 4 * self.least)
        self._deployment = functools.lru_cache(4096)(lambda key: deployment_of(study.settings(dict(key), _DEPLOYED)))
        self._cluster = functools.lru_cache(1024)(self._new_cluster)
        self._trace = functools.cache(trace_of)
        self._requests = functools.lru_cache(8)(self._new_requests)
        self._engine = [name for name in study.variables if name not in LOAD and name != "goodput"]
        self._load = [name for name in study.variables if name in LOAD and name not in _PACE]
        if "gpu" in study.variables and study.by_gpu.keys() & LOAD:
            self._load.append("gpu")
        # A trace that cannot be read is a mistake in the study, and not an invalid design.
        for trace in study.values("trace"):
            if isinstance(trace, str) and not study.variables.keys() & _OF_TRACE:
                self._trace(study.resolved("trace", trace), *map(study.fixed.get, _OF_TRACE))

    def __call__(self, designs: Columns, count: int) -> Outcomes:
        outcomes = Outcomes(count)
        for index, metrics in in_batches(_metrics, self._calls(designs, outcomes), count, self.lanes):
            if isinstance(metrics, InputError):
                outcomes.refuse(index, str(metrics))
                continue
            for row, failures in zip(index, metrics.pop("failures").tolist(), strict=True):
                if causes := [
                    f"{failures[cause]:,} as {cause.reason}" for cause in Failure if cause and failures[cause]
                ]:
                    outcomes.refuse([row], f"Requests failed: {', '.join(causes)}.")
            outcomes.record(index, metrics)
        return outcomes

    def build(self, design: Mapping[str, Any]) -> tuple[Any, Workload, Slo | None]:
        return self._deployment(_key(design, self._engine)), *self._load_of(design)

    def _calls(self, designs: Columns, outcomes: Outcomes) -> Iterator[tuple[int, Any]]:
        columns = {name: values.tolist() for name, values in designs.items()}
        for row in range(len(outcomes.reasons)):
            design = {name: values[row] for name, values in columns.items()}
            try:
                yield row, (self._cluster(_key(design, self._engine)), *self._load_of(design))
            except InputError as error:
                outcomes.refuse([row], str(error))

    def _load_of(self, design: Mapping[str, Any]) -> tuple[Workload, Slo | None]:
        settings = self.study.settings(design, (*_PACE, "goodput"))
        slo = slo_of(settings.pop("goodput", None))
        return workload_of(self._requests(_key(design, self._load)), **settings), slo

    def _new_cluster(self, key: _Key) -> Cluster:
        deployment = self._deployment(key)
        return jax.device_get(Cluster((Pool(deployment.step_cost(), deployment.scheduler),)))

    def _new_requests(self, key: _Key) -> Workload:
        load = self.study.settings(dict(key), LOAD.keys() - _PACE)
        if isinstance(load.get("trace"), Path):
            load["trace"] = self._trace(load["trace"], *(load.pop(name, None) for name in _OF_TRACE))
        return workload_of(**load)


def _key(design: Mapping[str, Any], names: list[str]) -> _Key:
    return tuple((name, design[name]) for name in names)
