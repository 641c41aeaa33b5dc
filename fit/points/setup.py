"""From a benchmark's row to what is simulated. No measured column is read here."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsim.costs import Costs
from jaxsim.costs.pack.precision import PRECISIONS
from jaxsim.errors import InputError
from jaxsim.fit.points.read import DEPLOYMENT, LOAD, TEXT_SETTINGS
from jaxsim.serving import Deployment, deploy
from jaxsim.serving.buckets import bucket
from jaxsim.specs import Gpu, ModelShape, default_limits, load_gpu, load_model
from jaxsim.workload import Workload, make_workload

_PROMPTS_A_CLIENT = 10
_SHORTEST_SHARE = 0.8  # Of the nominal length.
_MOST_PROMPTS = 2**17
# The server did run, so where vLLM's default leaves no room for a request, it was given more of the GPU.
_MEMORY_UTILIZATIONS = (0.9, 0.95, 0.98)


class Point(NamedTuple):
    """One row. If it cannot be simulated, it has only its `id` and the `reason`."""

    id: str
    deployment: Deployment | None
    workload: Workload | None  # Ends in empty requests, so that a whole table shares one compilation.
    requests: int = 0  # Without those.
    reason: str = ""


def set_up_points(table: pd.DataFrame, costs: Costs | None = None, **settings: Any) -> list[Point]:
    """One for each row of `read_points`. Rows of equal settings share their deployment and workload objects.

    `costs` stand for the rows on their GPU, and the other rows are refused. `settings` go to `deploy`.
    """
    prompts = table.num_prompts.where(table.num_prompts > 0, _PROMPTS_A_CLIENT * table.max_concurrency)
    padded = bucket(int(prompts[prompts <= _MOST_PROMPTS].to_numpy().max(initial=1)))
    deployment_of = functools.cache(functools.partial(_deployment, costs, settings))
    workload_of = functools.cache(functools.partial(_workload, padded))
    server = table[[*DEPLOYMENT, *TEXT_SETTINGS, "max_num_seqs", "max_num_batched_tokens", "max_concurrency"]]
    server = server.assign(longest=table.input_len + table.output_len)
    points = []
    for name, row, load, count in zip(
        table.id, server.itertuples(index=False), table[list(LOAD)].itertuples(index=False), prompts, strict=True
    ):
        try:
            points.append(Point(name, deployment_of(row), workload_of(count, *load), count))
        except InputError as error:
            points.append(Point(name, None, None, reason=str(error)))
    return points


def _deployment(costs: Costs | None, settings: dict[str, Any], row: Any) -> Deployment:
    gpu, model = _load_gpu(row.gpu), _load_model(row.model).quantized(row.quantization or None)
    if costs is not None and costs.gpu.name != gpu.name:
        raise InputError(f"The costs are for {costs.gpu.name}, and this row ran on {gpu.name}.")
    if row.longest > model.max_model_len:
        raise InputError(f"Requests of {row.longest:,} tokens are past the {model.max_model_len:,} of {model.name}.")
    if row.pipeline_parallel_size > 1 or row.data_parallel_size > 1 or row.enable_expert_parallel:
        raise InputError("Only tensor parallelism is modelled.")
    chosen = {
        "costs" if costs else "gpu": costs or gpu,
        "tensor_parallel_size": row.tensor_parallel_size,
        "kv_cache_dtype": row.kv_cache_dtype or _assumed_kv_cache_dtype(model, gpu),
        "max_num_seqs": row.max_num_seqs or min(row.max_concurrency, default_limits(gpu)[1]),
        "max_num_batched_tokens": row.max_num_batched_tokens or None,
        "enable_prefix_caching": False,
    }
    for utilization in _MEMORY_UTILIZATIONS:
        try:
            deployment = deploy(model, **(chosen | {"gpu_memory_utilization": utilization} | settings))
        except InputError as error:
            refusal = error
            continue
        if (deployment.scheduler.num_gpu_blocks - 1) * deployment.scheduler.block_size >= row.longest:
            return deployment
        refusal = InputError(f"The KV cache of {model.name} on {gpu.name} cannot hold {row.longest:,} tokens.")
    raise refusal


def _assumed_kv_cache_dtype(model: ModelShape, gpu: Gpu) -> str:
    """Who multiplies in 8 bits or fewer is taken to cache in 8 bits too."""
    weights = model.expert_precision if model.experts else model.precision
    is_narrow = PRECISIONS[weights].arithmetic != "bf16" or (weights == "mxfp4" and gpu.fp4_flops_per_s > 0)
    return "fp8" if is_narrow and gpu.fp8_flops_per_s > 0 else "auto"


def _workload(padded: int, prompts: int, input_len: int, output_len: int, max_concurrency: int) -> Workload:
    if prompts > _MOST_PROMPTS:
        raise InputError(f"A row may have at most {_MOST_PROMPTS:,} prompts, not {prompts:,}. Give it num_prompts.")
    random = np.random.default_rng(0)
    inputs, outputs = (np.pad(_lengths(random, n, prompts), (0, padded - prompts)) for n in (input_len, output_len))
    return make_workload(np.zeros(padded), inputs, outputs, max_concurrency=max_concurrency)


def _lengths(random: np.random.Generator, nominal: int, count: int) -> Int[np.ndarray, " count"]:
    """Evenly spread and then shuffled, so that a short run's mean length owes nothing to luck."""
    shares = _SHORTEST_SHARE + (1 - _SHORTEST_SHARE) * (random.permutation(count) + 0.5) / count
    return np.rint(nominal * shares).astype(np.int64)


_load_gpu, _load_model = functools.cache(load_gpu), functools.cache(load_model)
