"""Simulating a workload on a deployment."""

import jax
import numpy as np

from jaxsim.errors import InputError
from jaxsim.serving.cluster import Cluster, Pool
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.result import Result
from jaxsim.serving.serve import serve
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload


def simulate(
    deployment: Deployment, workload: Workload, slo: Slo | None = None, *, log_rows: int | None = None
) -> Result:
    """Serve `workload`. A pure function of pytrees, for use under `jit`, `vmap`, `grad` and `jacfwd`.

    With an `slo`, the summary has goodput. `log_rows` sizes the record that a derivative needs; a run that outgrows
    the default raises an error which says so.
    """
    if not jax.config.read("jax_enable_x64") or workload.arrival_s.dtype != np.float64:
        raise InputError(
            "jaxsim needs 64-bit times. Leave jax_enable_x64 on, as importing jaxsim sets it, "
            "and keep arrival times in float64."
        )
    return serve(Cluster((Pool(deployment.step_cost(), deployment.scheduler),)), workload, slo, log_rows=log_rows)
