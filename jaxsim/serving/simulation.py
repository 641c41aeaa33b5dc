"""Simulating a workload on a deployment."""

import dataclasses

import jax
import numpy as np

from jaxsim.costs.numbers import is_traced
from jaxsim.errors import InputError, check_types
from jaxsim.serving.cluster import Cluster
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated
from jaxsim.serving.operating_cost import OperatingCost, operating_cost_summary
from jaxsim.serving.result import Result
from jaxsim.serving.serve import serve
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload

_last_tables: tuple[Deployment | Disaggregated, tuple[Cluster, OperatingCost]] | None = None


def simulate(
    deployment: Deployment | Disaggregated, workload: Workload, slo: Slo | None = None, *, log_rows: int | None = None
) -> Result:
    """Serve `workload`. A pure function of pytrees, for use under `jit`, `vmap`, `grad` and `jacfwd`.

    With an `slo`, the summary has goodput. `log_rows` sizes the record that a derivative needs; a run that outgrows
    the default raises an error which says so.
    """
    check_arguments(deployment, workload, slo)
    cluster, operating_cost = tables_of(deployment)
    return finished(serve(cluster, workload, slo, log_rows=log_rows), operating_cost, workload)


def tables_of(deployment: Deployment | Disaggregated) -> tuple[Cluster, OperatingCost]:
    """The last deployment's are kept, since one often serves many loads and they take as long as 2,000 requests."""
    global _last_tables
    last = _last_tables
    if last is not None and last[0] is deployment:
        return last[1]
    tables = deployment.cluster(), deployment.upkeep()
    if not is_traced(deployment, tables):
        _last_tables = deployment, tables
    return tables


def check_arguments(deployment: Deployment | Disaggregated, workload: Workload, slo: Slo | None) -> None:
    check_types(check_arguments, locals())
    if not jax.config.read("jax_enable_x64") or workload.arrival_s.dtype != np.float64:
        raise InputError(
            "jaxsim needs 64-bit times. Leave jax_enable_x64 on, as importing jaxsim sets it, "
            "and keep arrival times in float64."
        )


def finished(result: Result, operating_cost: OperatingCost, workload: Workload) -> Result:
    """With the GPUs, dollars and joules in its summary, and with its load."""
    added = operating_cost_summary(operating_cost, result.summary["output_throughput"])
    return dataclasses.replace(result, summary=result.summary | added, workload=workload)
