"""Elasticities: the percent change in each statistic for one percent more of each input."""

import dataclasses
import math
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsim.costs import Calibration
from jaxsim.costs.calibration import REGIME_FIELDS
from jaxsim.event_loop import on_chosen_device
from jaxsim.programs import KeptJit
from jaxsim.serving.buckets import bucket
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.derivative import Outcome, log_rows_for, outcome
from jaxsim.serving.disaggregation import Disaggregated
from jaxsim.serving.experiment import Experiment
from jaxsim.serving.operating_cost import OperatingCost, operating_cost_summary
from jaxsim.serving.result import Result
from jaxsim.serving.serve import experiment_of, result_of
from jaxsim.serving.simulation import check_arguments, finished
from jaxsim.serving.statistics import Slo, Summary
from jaxsim.workload import Workload

_Deployed = TypeVar("_Deployed", bound=Deployment | Disaggregated)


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
    pools = []
    for pool in deployment.pools:
        changes = {}
        for name, now in pool.numbers.items():
            if (key := "flops" if name.endswith("_flops") and "flops" in factors else name) in factors:
                changes[name] = now * factors[key]
        # Scaling a link does not move the pools.
        pools.append(dataclasses.replace(pool.replace(**changes), link_given=pool.link_given))
    changed = Disaggregated(*pools) if isinstance(deployment, Disaggregated) else pools[0]
    return cast(_Deployed, changed), workload.at_rate(factors.get("rate", 1.0))


def elasticities(
    deployment: Deployment | Disaggregated, workload: Workload, slo: Slo | None = None
) -> dict[str, dict[str, float]]:
    """d log(statistic) / d log(input), by statistic and then by input. It is 0 where the statistic is 0 or infinite."""
    return result_and_elasticities(deployment, workload, slo)[1]


def result_and_elasticities(
    deployment: Deployment | Disaggregated, workload: Workload, slo: Slo | None = None
) -> tuple[Result, dict[str, dict[str, float]]]:
    """Both from one program, which spares compiling the engine for `simulate` as well."""
    check_arguments(deployment, workload, slo)
    cluster, inputs = deployment.cluster(), inputs_of(deployment)
    given = experiment_of(cluster, workload, slo), deployment.upkeep()

    def tables(factors: dict[str, Array]) -> Any:
        changed, load = scaled(deployment, workload, factors)
        return eqx.filter((experiment_of(changed.cluster(), load, slo), changed.upkeep()), _is_float(given))

    changes = jax.vmap(lambda direction: jax.jvp(tables, (dict.fromkeys(inputs, 1.0),), (direction,))[1])(
        dict(zip(inputs, np.eye(len(inputs)), strict=True))
    )
    log_rows = log_rows_for(cluster, workload)
    slopes_of = on_chosen_device(_slopes)
    run, values, slopes = slopes_of(given, changes, log_rows=bucket(log_rows))
    if cluster.is_one_engine and run.counts.log_rows > log_rows:
        run, values, slopes = slopes_of(given, changes, log_rows=bucket(int(run.counts.log_rows)))
    values, slopes = jax.device_get((values, slopes))
    elasticity = {
        statistic: {
            name: float(slope / value) if 0 < abs(value) < math.inf else 0.0
            for name, slope in zip(inputs, slopes[statistic], strict=True)
        }
        for statistic, value in values.items()
    }
    return finished(result_of(run, workload), given[1], workload), elasticity


def _is_float(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.result_type(leaf).kind == "f", tree)


def _outcome_and_slopes(
    given: tuple[Experiment, OperatingCost], changes: Any, log_rows: int
) -> tuple[Outcome, Summary, Summary]:
    """With the statistics that are floats, and their slopes along each of the stacked `changes`."""
    floats, rest = eqx.partition(given, _is_float(given))

    def summary(floats: Any) -> tuple[Summary, Outcome]:
        experiment, operating_cost = eqx.combine(floats, rest)
        run = outcome(experiment, log_rows, may_overflow=False)
        values = run.summary | operating_cost_summary(operating_cost, run.summary["output_throughput"])
        return {name: value for name, value in values.items() if value.dtype == float}, run

    along = jax.vmap(lambda change: jax.jvp(summary, (floats,), (change,), has_aux=True), out_axes=(None, 0, None))
    values, slopes, run = along(changes)
    return run, values, slopes


_slopes = KeptJit(_outcome_and_slopes, "log_rows")
