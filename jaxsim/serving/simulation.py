"""Simulating a workload on a deployment."""

import dataclasses

import jax
import numpy as np

from jaxsim.errors import InputError
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated
from jaxsim.serving.result import Result
from jaxsim.serving.serve import serve
from jaxsim.serving.statistics import Slo
from jaxsim.serving.upkeep import upkeep_summary
from jaxsim.workload import Workload


def simulate(
    deployment: Deployment | Disaggregated, workload: Workload, slo: Slo | None = None, *, log_rows: int | None = None
) -> Result:
    """Serve `workload`. A pure function of pytrees, for use under `jit`, `vmap`, `grad` and `jacfwd`.

    With an `slo`, the summary has goodput. `log_rows` sizes the record that a derivative needs; a run that outgrows
    the default raises an error which says so.
    """
    check_precision(workload)
    return with_upkeep(deployment, serve(deployment.cluster(), workload, slo, log_rows=log_rows))


def check_precision(workload: Workload) -> None:
    if not jax.config.read("jax_enable_x64") or workload.arrival_s.dtype != np.float64:
        raise InputError(
            "jaxsim needs 64-bit times. Leave jax_enable_x64 on, as importing jaxsim sets it, "
            "and keep arrival times in float64."
        )


def with_upkeep(deployment: Deployment | Disaggregated, result: Result) -> Result:
    """With the GPUs, dollars and joules in its summary."""
    added = upkeep_summary(deployment.upkeep(), result.summary["output_throughput"])
    return dataclasses.replace(result, summary=result.summary | added)
