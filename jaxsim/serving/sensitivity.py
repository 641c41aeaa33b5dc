"""Elasticities: the percent change in each statistic for one percent more of each input."""

import dataclasses

import jax
from jaxtyping import Array

from jaxsim.serving.cluster import Cluster, Pool
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.derivative import log_rows_for
from jaxsim.serving.serve import serve
from jaxsim.serving.simulation import simulate
from jaxsim.serving.statistics import Slo
from jaxsim.workload import Workload


def inputs_of(deployment: Deployment) -> list[str]:
    """The inputs that can matter to this deployment."""
    moe = ["moe"] if deployment.model.experts else []
    link = ["hb_bandwidth", "hb_latency"] if deployment.tensor_parallel_size > 1 else []
    speeds = ["flops", "memory_bandwidth"] if deployment.speeds else []
    return ["rate", "dense", *moe, "prefill_attention", "decode_attention", "head", *speeds, *link]


def scaled(deployment: Deployment, workload: Workload, factors: dict[str, Array]) -> tuple[Deployment, Workload]:
    """Both, with each named input multiplied by its factor. `flops` stands for the FLOP/s at every precision."""
    link = deployment.link
    now = {"hb_bandwidth": link.bandwidth_bytes_per_s, "hb_latency": link.latency_s} | deployment.speeds
    now |= {
        field.name: getattr(deployment.calibration, field.name) for field in dataclasses.fields(deployment.calibration)
    }
    changes = {name: now[name] * factor for name, factor in factors.items() if name not in ("rate", "flops")}
    if "flops" in factors:
        changes |= {name: rate * factors["flops"] for name, rate in deployment.speeds.items() if name.endswith("flops")}
    return deployment.replace(**changes), workload.at_rate(factors.get("rate", 1.0))


def elasticities(deployment: Deployment, workload: Workload, slo: Slo | None = None) -> dict[str, dict[str, float]]:
    """d log(statistic) / d log(input), by statistic and then by input. It is 0 where the statistic is."""
    log_rows = max(log_rows_for(deployment.scheduler, workload), int(simulate(deployment, workload, slo).log_rows))

    def summary(factors: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        changed, load = scaled(deployment, workload, factors)
        cluster = Cluster((Pool(changed.step_cost(), changed.scheduler),))
        result = serve(cluster, load, slo, log_rows=log_rows, may_overflow=False)
        values = {name: value for name, value in result.summary.items() if value.dtype == float}
        return values, values

    inputs = inputs_of(deployment)
    slopes, values = jax.device_get(jax.jacfwd(summary, has_aux=True)(dict.fromkeys(inputs, 1.0)))
    return {
        statistic: {name: float(slopes[statistic][name] / value) if value else 0.0 for name in inputs}
        for statistic, value in values.items()
    }
