"""A model on GPUs, with its engine settings."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike

from jaxsim.costs import Costs, KernelCosts, builtin_costs, load_costs
from jaxsim.errors import InputError
from jaxsim.serving.scheduler import MAX_LIMIT, Scheduler
from jaxsim.specs import (
    Gpu,
    ModelShape,
    default_limits,
    kv_blocks,
    load_gpu,
    load_model,
    parse_bandwidth,
    parse_duration,
)
from jaxsim.step import CostScale, StepCost, step_cost
from jaxsim.topology import Link

_LINK_FIELDS = {"hb_bandwidth": "bandwidth_bytes_per_s", "hb_latency": "latency_s"}


class Deployment(eqx.Module):
    """One vLLM replica. Build it with `deploy`, and vary it with `replace`, also under `jit`, `vmap` and `grad`."""

    model: ModelShape = eqx.field(static=True)
    tensor_parallel_size: int = eqx.field(static=True)
    kernels: KernelCosts
    scale: CostScale
    link: Link
    scheduler: Scheduler

    def replace(self, **changes: Any) -> "Deployment":
        """Set `kernels`, fields of `CostScale` or `Scheduler`, `hb_bandwidth` (bytes/s) or `hb_latency` (s).

        Nothing else follows: in particular, the KV cache keeps its size when the limits change.
        """
        parts = {}
        for part in ("scale", "link", "scheduler"):
            fields = (
                _LINK_FIELDS if part == "link" else {f.name: f.name for f in dataclasses.fields(getattr(self, part))}
            )
            chosen = {field: changes.pop(name) for name, field in fields.items() if name in changes}
            parts[part] = dataclasses.replace(getattr(self, part), **chosen)
        kernels = changes.pop("kernels", self.kernels)
        if changes:
            raise InputError(f"replace() cannot set {', '.join(changes)}. Check the name, or call deploy() again.")
        return dataclasses.replace(self, kernels=kernels, **parts)

    def step_cost(self) -> StepCost:
        for field in dataclasses.fields(self.scale):
            _check_amount(f"The scale of {field.name}", getattr(self.scale, field.name), may_be_zero=True)
        _check_amount("hb_bandwidth", self.link.bandwidth_bytes_per_s, may_be_zero=False)
        _check_amount("hb_latency", self.link.latency_s, may_be_zero=True)
        return _step_cost(self.model, self.kernels, self.tensor_parallel_size, self.link, self.scale)


_step_cost = jax.jit(step_cost, static_argnums=(0, 2))


def deploy(
    model: str | Path | ModelShape,
    gpu: str | Gpu | None = None,
    *,
    costs: str | Path | Costs | None = None,
    tensor_parallel_size: int = 1,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    max_model_len: int | None = None,
    block_size: int = 16,
    gpu_memory_utilization: float = 0.9,
    num_gpu_blocks_override: int | None = None,
    enable_prefix_caching: bool = True,
    enable_chunked_prefill: bool = True,
    long_prefill_token_threshold: int = 0,
    async_scheduling: bool = True,
    enforce_eager: bool = False,
    hb_bandwidth: str | float | None = None,
    hb_latency: str | float | None = None,
) -> Deployment:
    """`model` on the built-in costs for `gpu`, or on fitted `costs`. Settings and defaults are `vllm serve`'s.

    The link between tensor-parallel GPUs is given as text with a unit, or in bytes per second and seconds.
    """
    model = model if isinstance(model, ModelShape) else load_model(model)
    costs = _chosen_costs(model, gpu, costs)
    kernels = costs.kernels(model, tensor_parallel_size)
    max_model_len = model.max_model_len if max_model_len is None else max_model_len
    if max_model_len > model.max_model_len:
        raise InputError(
            f"max_model_len is {max_model_len:,}, but {model.name} allows at most {model.max_model_len:,}."
        )
    default_budget, default_seqs = default_limits(costs.gpu)
    budget, seqs = max_num_batched_tokens, default_seqs if max_num_seqs is None else max_num_seqs
    if budget is None:
        budget = min(
            default_budget if enable_chunked_prefill else max(default_budget, max_model_len), seqs * max_model_len
        )
    if max_num_seqs is None:
        seqs = min(seqs, budget)
    scheduler = Scheduler(
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        num_gpu_blocks=MAX_LIMIT if num_gpu_blocks_override is None else num_gpu_blocks_override,
        max_model_len=max_model_len,
        long_prefill_token_threshold=long_prefill_token_threshold or None,
        enable_chunked_prefill=enable_chunked_prefill,
        enforce_eager=enforce_eager,
        block_size=block_size,
        enable_prefix_caching=enable_prefix_caching,
        async_scheduling=async_scheduling,
    )
    scheduler.check()
    if num_gpu_blocks_override is None:
        blocks = kv_blocks(model, costs.gpu, tensor_parallel_size, block_size, gpu_memory_utilization, budget, seqs)
        scheduler = dataclasses.replace(scheduler, num_gpu_blocks=blocks)
    bandwidth = costs.gpu.link_bandwidth_bytes_per_s if hb_bandwidth is None else hb_bandwidth
    latency = costs.gpu.link_latency_s if hb_latency is None else hb_latency
    link = Link(
        jnp.asarray(parse_bandwidth(bandwidth) if isinstance(bandwidth, str) else bandwidth),
        jnp.asarray(parse_duration(latency) if isinstance(latency, str) else latency),
    )
    return Deployment(model, tensor_parallel_size, kernels, CostScale(), link, scheduler)


def _chosen_costs(model: ModelShape, gpu: str | Gpu | None, costs: str | Path | Costs | None) -> Costs:
    if costs is not None and gpu is None:
        return costs if isinstance(costs, Costs) else load_costs(costs)
    if gpu is not None and costs is None:
        gpu = gpu if isinstance(gpu, Gpu) else load_gpu(gpu)
        return dataclasses.replace(builtin_costs(model, gpu), gpu=gpu)
    raise InputError("Give either a GPU with built-in costs (--gpu) or a cost file (--costs), which names its own GPU.")


def _check_amount(name: str, value: ArrayLike, may_be_zero: bool) -> None:
    if not isinstance(value, Tracer):
        amount = np.asarray(value)
        if not np.all(((amount >= 0) if may_be_zero else (amount > 0)) & (amount < math.inf)):
            raise InputError(f"{name} is {amount}; give a finite number {'of at least' if may_be_zero else 'above'} 0.")
