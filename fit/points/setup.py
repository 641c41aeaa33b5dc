"""From a benchmark's row to what is simulated. No measured column is read here."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxsim.costs import Costs
from jaxsim.costs.calibration import stacked
from jaxsim.costs.pack.precision import PRECISIONS
from jaxsim.costs.servers import MEASURED_KERNELS, OLD_ENGINE, server_fit
from jaxsim.errors import InputError
from jaxsim.fit.points.read import DEGREES, DEPLOYMENT, LOAD
from jaxsim.serving import Deployment, deploy
from jaxsim.serving.buckets import bucket
from jaxsim.specs import Gpu, ModelShape, default_limits, load_gpu, load_model
from jaxsim.workload import Workload, make_workload

_PROMPTS_A_CLIENT = 10
_SHORTEST_SHARE = 0.8  # Of the nominal length.
_MOST_PROMPTS = 2**17
_FEWEST_RUNNING, _MEMORY_UTILIZATIONS = 16, (0.9, 0.95, 0.98)
_FIRST_NEW_RELEASE = 0, 14


class Point(NamedTuple):
    """One row. If it cannot be simulated, it has only its `id` and the `reason`."""

    id: str
    deployment: Deployment | None
    workload: Workload | None  # Ends in empty requests, so that a whole table shares one compilation.
    requests: int = 0  # Without those.
    reason: str = ""
    groups: tuple[str, ...] = ()  # Whose shipped terms it has.


def set_up_points(table: pd.DataFrame, costs: Costs | None = None, **settings: Any) -> list[Point]:
    """One for each row of `read_points`. Rows of equal settings share their deployment and workload objects.

    `costs` stand for the rows on their GPU, and the other rows are refused. `settings` go to `deploy`.
    """
    prompts = table.num_prompts.where(table.num_prompts > 0, _PROMPTS_A_CLIENT * table.max_concurrency)
    padded = bucket(int(prompts[(prompts <= _MOST_PROMPTS) & (table.refusal == "")].to_numpy().max(initial=1)))
    deployment_of = functools.cache(functools.partial(_deployment, costs, settings))
    workload_of = functools.cache(functools.partial(_workload, padded))
    servers = table[[*DEPLOYMENT, "kv_cache_dtype", "max_num_seqs", "max_num_batched_tokens", "replicas"]]
    servers = servers.assign(
        is_old=table.engine_version.map(_is_old), gpu_memory_utilization=table.gpu_memory_utilization.fillna(0)
    )
    loads = table[list(LOAD)].itertuples(index=False)
    shortest_shares = table.min_length_ratio.fillna(_SHORTEST_SHARE)
    points = []
    for name, refusal, server, load, count, shortest in zip(
        table.id, table.refusal, servers.itertuples(index=False), loads, prompts, shortest_shares, strict=True
    ):
        try:
            if refusal:
                raise InputError(refusal)
            deployment = _with_room(functools.partial(deployment_of, server), *load)
            groups = deployment.shard.server_groups + (OLD_ENGINE,) * bool(server.is_old)
            points.append(Point(name, deployment, workload_of(count, shortest, *load), count, groups=groups))
        except InputError as error:
            points.append(Point(name, None, None, reason=str(error)))
    return points


def _is_old(version: str) -> bool:
    release = re.match(r"v?(\d+)\.(\d+)", version)
    return release is not None and (int(release[1]), int(release[2])) < _FIRST_NEW_RELEASE


def _with_room(deployment_of: Callable[..., Deployment], input_len: int, output_len: int, clients: int) -> Deployment:
    """The server did run. So where the defaults leave next to no KV cache, it was given more of the GPU."""
    tokens, roomiest = input_len + output_len, None
    for changes in [{}, *({"gpu_memory_utilization": share, "sequences": clients} for share in _MEMORY_UTILIZATIONS)]:
        try:
            roomiest = deployment_of(**changes)
        except InputError:
            if changes.get("gpu_memory_utilization") == _MEMORY_UTILIZATIONS[-1]:
                raise
            continue
        scheduler = roomiest.scheduler
        cached_tokens = int(scheduler.usable_blocks()) * scheduler.block_size
        if cached_tokens * roomiest.parallelism.data * roomiest.replicas >= tokens * min(clients, _FEWEST_RUNNING):
            break
    assert roomiest is not None
    if tokens > (most := min(cached_tokens, scheduler.max_model_len)):
        raise InputError(f"A request has up to {tokens:,} tokens, and this server can hold {most:,}.")
    return roomiest


def _deployment(
    costs: Costs | None, settings: dict[str, Any], server: Any, sequences: int = 0, **memory: Any
) -> Deployment:
    gpu, model = _load_gpu(server.gpu), _load_model(server.model).quantized(server.quantization or None)
    if costs is not None and costs.gpu.name != gpu.name:
        raise InputError(f"The costs are for {costs.gpu.name}, and this row ran on {gpu.name}.")
    # Published checkpoints mostly keep the attention in 16 bits.
    if model.experts and model.precisions == {"nvfp4"} and server.quantization:
        model = dataclasses.replace(model, precision="bf16")
    assumed = {
        "costs" if costs else "gpu": costs or gpu,
        **{name: getattr(server, name) for name in DEGREES},
        "enable_expert_parallel": server.enable_expert_parallel and model.experts > 0,
        "kv_cache_dtype": server.kv_cache_dtype or _assumed_kv_cache_dtype(model, gpu),
        "max_num_seqs": server.max_num_seqs or min(sequences, default_limits(gpu)[1]) or None,
        "max_num_batched_tokens": server.max_num_batched_tokens or None,
        "gpu_memory_utilization": server.gpu_memory_utilization or _MEMORY_UTILIZATIONS[0],
        "replicas": server.replicas or 1,
        "enable_prefix_caching": False,
    }
    deployment = deploy(model, **(assumed | memory | settings))
    if server.is_old and MEASURED_KERNELS in deployment.shard.server_groups:
        return deployment.replace(calibration=stacked(deployment.calibration, server_fit().calibration([OLD_ENGINE])))
    return deployment


def _assumed_kv_cache_dtype(model: ModelShape, gpu: Gpu) -> str:
    """Who multiplies in 8 bits or fewer is taken to cache in 8 bits too."""
    weights = model.expert_precision if model.experts else model.precision
    is_narrow = PRECISIONS[weights].arithmetic != "bf16" or (weights == "mxfp4" and gpu.fp4_flops_per_s > 0)
    return "fp8" if is_narrow and gpu.fp8_flops_per_s > 0 else "auto"


def _workload(
    padded: int, prompts: int, shortest_share: float, input_len: int, output_len: int, max_concurrency: int
) -> Workload:
    if prompts > _MOST_PROMPTS:
        raise InputError(f"A row may have at most {_MOST_PROMPTS:,} prompts, not {prompts:,}. Give it num_prompts.")
    random = np.random.default_rng(0)
    inputs, outputs = (
        np.pad(_lengths(random, n, shortest_share, prompts), (0, padded - prompts)) for n in (input_len, output_len)
    )
    return make_workload(np.zeros(padded), inputs, outputs, max_concurrency=max_concurrency)


def _lengths(random: np.random.Generator, nominal: int, shortest_share: float, count: int) -> Int[np.ndarray, " count"]:
    """Evenly spread and then shuffled, so that a short run's mean length owes nothing to luck."""
    shares = shortest_share + (1 - shortest_share) * (random.permutation(count) + 0.5) / count
    return np.rint(nominal * shares).clip(min=1).astype(np.int64)


_load_gpu, _load_model = functools.cache(load_gpu), functools.cache(load_model)
