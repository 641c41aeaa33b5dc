"""Residuals of serving runs, and their slopes through the simulator."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxsim.fit.calibration.observations import Latencies, Statistics
from jaxsim.fit.calibration.solver import Noise, Rows, Slopes
from jaxsim.fit.calibration.tangents import output_slopes, outputs
from jaxsim.fit.calibration.terms import Changes, Term, changed, reach, usual_spread
from jaxsim.serving import Deployment, Disaggregated
from jaxsim.serving.buckets import bucket
from jaxsim.serving.cluster import Cluster
from jaxsim.workload import Workload

_NUDGE = 1e-3  # Of a prior's spread. Cost tables are smooth, and all but linear, in each field.
_SMALL_JOB_REQUESTS = 2**13

Servers = Deployment | Disaggregated


class Case(NamedTuple):
    deployment: Servers  # Cases that hold the very same object share the work of pricing it.
    workload: Workload
    observations: Statistics | Latencies
    groups: tuple[str, ...] = ()


def fields_of(calibration: Any) -> dict[str, float]:
    return {field.name: float(getattr(calibration, field.name)) for field in dataclasses.fields(calibration)}


class ServingModel:
    """The rows of all cases, one after another. Models, GPUs and degrees share the engine's compilations."""

    def __init__(self, cases: Sequence[Case], terms: Sequence[Term]) -> None:
        self.cases = cases
        self._fields = list(dict.fromkeys(field for each in terms for field in each.fields))
        self._reaches = [reach(terms, self._fields, case.groups) for case in cases]
        self._is_small = sum(bucket(len(case.workload)) for case in cases) <= _SMALL_JOB_REQUESTS
        self._ends = np.cumsum([len(case.observations.measured) for case in cases])[:-1]

    def by_case(self, rows: Rows) -> list[Rows]:
        return np.split(rows, self._ends)

    def deployments(self, changes: Changes) -> list[Servers]:
        """Each case's, after the changes."""
        made: dict[tuple[int, bytes], Servers] = {}
        keys = []
        for case, reached in zip(self.cases, self._reaches, strict=True):
            by_field = reached @ changes
            keys.append(key := (id(case.deployment), by_field.tobytes()))
            if key not in made:
                made[key] = changed_deployment(case.deployment, dict(zip(self._fields, by_field, strict=True)))
        return [made[key] for key in keys]

    def residuals(self, changes: Changes) -> Rows:
        rows = []
        for case, _, cluster in self._priced(changes):
            seen = case.observations
            rows.append(np.log(seen.rows_of(outputs(cluster, case.workload)) / seen.measured))
        return np.concatenate(rows)

    def slopes(self, changes: Changes) -> Slopes:
        rows, tangents = [], {}
        for (case, deployment, cluster), reached in zip(self._priced(changes), self._reaches, strict=True):
            # Cases of one deployment differ by their groups' terms at most, which barely change these slopes.
            if (key := id(case.deployment)) not in tangents:
                tangents[key] = _table_slopes(deployment, cluster, self._fields)
            seen = case.observations
            both = output_slopes(cluster, tangents[key], case.workload, self._is_small)
            predicted, by_field = map(seen.rows_of, both)
            relative = by_field / predicted
            if isinstance(seen, Latencies) and not cluster.is_one_engine:
                # Behind a router one request's slope is mostly noise, which would pass for information.
                is_routed = np.array([not field.startswith("front_end") for field in self._fields])
                relative[is_routed] = seen.smoothed(relative[is_routed])
            rows.append(relative.T @ reached)
        return np.concatenate(rows)

    def noise(self, residuals: Rows) -> Noise:
        parts = (case.observations.noise(rows) for case, rows in zip(self.cases, self.by_case(residuals), strict=True))
        return Noise(*map(np.concatenate, zip(*parts, strict=True)))

    def _priced(self, changes: Changes) -> Iterator[tuple[Case, Servers, Cluster]]:
        clusters: dict[int, Cluster] = {}
        for case, deployment in zip(self.cases, self.deployments(changes), strict=True):
            if id(deployment) not in clusters:
                clusters[id(deployment)] = deployment.cluster()
            yield case, deployment, clusters[id(deployment)]


def changed_deployment(deployment: Servers, changes: dict[str, float]) -> Servers:
    return deployment.replace(**changed(fields_of(deployment.pools[0].calibration), changes))


def _table_slopes(deployment: Servers, cluster: Cluster, fields: list[str]) -> Cluster:
    """By differences, since a derivative of the pricing would be compiled anew for every model and degree."""
    nudges = np.array([_NUDGE * usual_spread(field) for field in fields])
    nudged = [
        changed_deployment(deployment, {field: nudge}).cluster() for field, nudge in zip(fields, nudges, strict=True)
    ]

    def slopes(table: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return ((np.stack(others) - table).T / nudges).T

    return jax.tree.map(slopes, *jax.device_get(eqx.filter([cluster, *nudged], eqx.is_inexact_array)))
