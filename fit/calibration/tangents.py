"""A run's outputs, and their derivatives through the simulator along several changes of its cost tables."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsim.fit.calibration.observations import Outputs
from jaxsim.programs import KeptJit
from jaxsim.serving import Result, serve
from jaxsim.serving.buckets import padded_in_send_order
from jaxsim.serving.cluster import Cluster
from jaxsim.workload import Workload

_LEAST_LOG_ROWS = 2**15


def outputs(cluster: Cluster, workload: Workload) -> Outputs:
    return _on_host(_times_of(serve(cluster, workload, log_rows=0)), np.asarray(workload.output_tokens))


def output_slopes(
    cluster: Cluster, tangents: Cluster, workload: Workload, is_small_job: bool
) -> tuple[Outputs, Outputs]:
    """`tangents` has the cluster's float arrays, each with a leading axis of directions."""
    result = serve(cluster, workload, log_rows=0)
    # Padded here, so that one program serves runs of any length in a size bucket.
    padded = jax.device_get(padded_in_send_order(workload, with_prefixes=True))
    padded = dataclasses.replace(padded, arrival_s=np.maximum.accumulate(padded.arrival_s))
    log_rows = max(_LEAST_LOG_ROWS, 1 << int(result.log_rows).bit_length())
    program = _QUICKLY_COMPILED if is_small_job else _OPTIMISED
    summary, *times_s = jax.device_get(program(cluster, tangents, padded, log_rows=log_rows))
    place = np.arange(len(workload)) if workload.send_order is None else np.argsort(workload.send_order)
    output_tokens = np.asarray(workload.output_tokens)
    changes = (summary, *(each_s[:, place] for each_s in times_s))
    return _on_host(_times_of(result), output_tokens), _on_host(changes, output_tokens)


def _changes(cluster: Cluster, tangents: Cluster, workload: Workload, log_rows: int) -> tuple[Any, ...]:
    tables, rest = eqx.partition(cluster, jax.tree.map(lambda each: each is not None, tangents, is_leaf=_is_none))

    def run(tables: Cluster) -> tuple[Any, ...]:
        return _times_of(serve(eqx.combine(tables, rest), workload, log_rows=log_rows, may_overflow=False))

    return jax.vmap(lambda tangent: jax.jvp(run, (tables,), (tangent,))[1])(tangents)


_OPTIMISED = KeptJit(_changes, "log_rows")
# For a few short runs, optimising the machine code takes longer than all the runs of a fit.
_QUICKLY_COMPILED = KeptJit(_changes, "log_rows", compiler_options={"xla_backend_optimization_level": 0})


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _times_of(result: Result) -> tuple[Any, ...]:
    summary = {name: value for name, value in result.summary.items() if value.dtype == float}
    return summary, result.arrival_s, result.first_token_s, result.finish_s


def _on_host(times: tuple[Any, ...], output_tokens: np.ndarray) -> Outputs:
    summary, sent_s, first_token_s, finish_s = jax.device_get(times)
    return Outputs(summary, first_token_s - sent_s, (finish_s - first_token_s) / np.maximum(output_tokens - 1, 1))
