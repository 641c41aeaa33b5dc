"""Elasticities: the percent change in each statistic for one percent more of each input."""

import dataclasses
import math
from typing import TypeVar

import jax
from jaxtyping import Array

from jaxsim.costs import Calibration
from jaxsim.costs.calibration import REGIME_FIELDS
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.derivative import log_rows_for
from jaxsim.serving.disaggregation import PREFIXES, Disaggregated
from jaxsim.serving.serve import serve
from jaxsim.serving.simulation import simulate, with_upkeep
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload

_Deployed = TypeVar("_Deployed", Deployment, Disaggregated)


def inputs_of(deployment: Deployment | Disaggregated) -> list[str]:
    """The inputs that can matter to this deployment's times."""
    pools = deployment.pools
    talks = any(pool.shard.parallelism.gpus > 1 for pool in pools)
    spans = len(pools) > 1 or any(pool.shard.parallelism.gpus > pool.fabric.hb_domain_size for pool in pools)
    unused = [*REGIME_FIELDS] + ([] if any(pool.model.experts for pool in pools) else ["moe"])
    unused += [] if talks else ["collective_latency", "collective_bandwidth"]
    terms = (field.name for field in dataclasses.fields(Calibration) if field.name not in unused)
    return [
        "rate",
        *(name for name in terms if any(getattr(pool.calibration, name) for pool in pools)),
        *(["flops", "memory_bandwidth"] if all(pool.speeds for pool in pools) else []),
        *(["hb_bandwidth", "hb_latency"] if talks or spans else []),
        *(["nic_bandwidth", "nic_latency", "hb_domain_size"] if spans else []),
    ]


def scaled(deployment: _Deployed, workload: Workload, factors: dict[str, Array]) -> tuple[_Deployed, Workload]:
    """Both, with each named input multiplied by its factor in every pool. `flops` stands for every precision's."""
    changes = {}
    for prefix, pool in zip(PREFIXES if len(deployment.pools) > 1 else [""], deployment.pools, strict=True):
        for name, now in pool.numbers.items():
            if (key := "flops" if name.endswith("_flops") and "flops" in factors else name) in factors:
                changes[prefix + name] = now * factors[key]
    return deployment.replace(**changes), workload.at_rate(factors.get("rate", 1.0))


def elasticities(deployment: _Deployed, workload: Workload, slo: Slo | None = None) -> dict[str, dict[str, float]]:
    """d log(statistic) / d log(input), by statistic and then by input. It is 0 where the statistic is 0 or infinite."""
    log_rows = max(log_rows_for(deployment.cluster(), workload), int(simulate(deployment, workload, slo).log_rows))

    def summary(factors: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        changed, load = scaled(deployment, workload, factors)
        result = with_upkeep(changed, serve(changed.cluster(), load, slo, log_rows=log_rows, may_overflow=False))
        values = {name: value for name, value in result.summary.items() if value.dtype == float}
        return values, values

    inputs = inputs_of(deployment)
    slopes, values = jax.device_get(jax.jacfwd(summary, has_aux=True)(dict.fromkeys(inputs, 1.0)))
    return {
        statistic: {
            name: float(slopes[statistic][name] / value) if 0 < abs(value) < math.inf else 0.0 for name in inputs
        }
        for statistic, value in values.items()
    }
