"""A model on GPUs, with its engine settings."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs import Calibration, Costs, DerivedTerms, KernelCosts, builtin_costs, load_costs
from jaxsim.errors import InputError
from jaxsim.serving.result import Result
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
from jaxsim.step import (
    Hardware,
    Shard,
    StepCost,
    cost_notes,
    hardware_of,
    step_breakdown,
    step_cost,
    uniform_batch,
)
from jaxsim.topology.link import Link, as_float

_LINK_FIELDS = {"hb_bandwidth": "bandwidth_bytes_per_s", "hb_latency": "latency_s"}


class Deployment(eqx.Module):
    """One vLLM replica. Build it with `deploy`, and vary it with `replace`, also under `jit`, `vmap` and `grad`."""

    model: ModelShape = eqx.field(static=True)
    tensor_parallel_size: int = eqx.field(static=True)
    kernels: KernelCosts
    calibration: Calibration
    hardware: Hardware
    scheduler: Scheduler

    @property
    def link(self) -> Link:
        return self.hardware.link

    @property
    def shard(self) -> Shard:
        return Shard(self.model, self.tensor_parallel_size, self.kernels, self.hardware)

    @property
    def speeds(self) -> dict[str, Array]:
        """The GPU's FLOP/s and bytes/s, under their names in `replace`. A model's own profile follows none of them."""
        if any(self.kernels.families.values()):
            return {}
        flops_per_s = {f"{arithmetic}_flops": rate for arithmetic, rate in self.hardware.flops_per_s.items()}
        return flops_per_s | {"memory_bandwidth": self.hardware.memory_bandwidth_bytes_per_s}

    def replace(self, **changes: Any) -> "Deployment":
        """Set `kernels`, fields of `Calibration` or `Scheduler`, `hb_bandwidth`, `hb_latency` or `speeds`.

        Nothing else follows: in particular, the KV cache keeps its size when the limits change.
        """
        parts = {}
        for part in ("calibration", "link", "scheduler"):
            fields = (
                _LINK_FIELDS if part == "link" else {f.name: f.name for f in dataclasses.fields(getattr(self, part))}
            )
            chosen = {field: changes.pop(name) for name, field in fields.items() if name in changes}
            parts[part] = dataclasses.replace(getattr(self, part), **chosen)
        hardware = dataclasses.replace(self.hardware, link=parts.pop("link"))
        if speeds := {name: as_float(changes.pop(name, now)) for name, now in self.speeds.items()}:
            flops_per_s = {arithmetic: speeds[f"{arithmetic}_flops"] for arithmetic in hardware.flops_per_s}
            hardware = dataclasses.replace(
                hardware, flops_per_s=flops_per_s, memory_bandwidth_bytes_per_s=speeds["memory_bandwidth"]
            )
        kernels = changes.pop("kernels", self.kernels)
        if changes:
            remedy = f"This GPU's speeds are {', '.join(speeds)}" if speeds else "Speeds need use_profile=False"
            raise InputError(
                f"replace() cannot set {', '.join(changes)}. Check the name, or call deploy() again. {remedy}."
            )
        return dataclasses.replace(self, kernels=kernels, hardware=hardware, **parts)

    def step_cost(self) -> StepCost:
        for field in dataclasses.fields(self.calibration):
            _check_amount(f"The calibration's {field.name}", getattr(self.calibration, field.name), may_be_zero=True)
        for name, rate in (self.speeds | {"hb_bandwidth": self.link.bandwidth_bytes_per_s}).items():
            _check_amount(name, rate, may_be_zero=False)
        _check_amount("hb_latency", self.link.latency_s, may_be_zero=True)
        return step_cost(self.shard, self.calibration)

    def breakdown(
        self, decodes: int = 0, context: int = 0, prefill_tokens: int = 0, cached: int = 0
    ) -> dict[str, Float[Array, ""]]:
        """Seconds by operator, which sum to the duration of one step.

        The step has `decodes` of `context` tokens each, and a chunk of `prefill_tokens` over `cached` ones.
        """
        sizes = {"decodes": decodes, "context": context, "prefill_tokens": prefill_tokens, "cached": cached}
        for name, size in sizes.items():
            _check_amount(name, size, may_be_zero=True)
        batch = uniform_batch(self.step_cost(), self.model.sliding_window, **sizes)
        padded = batch._replace(padded_tokens=self.scheduler.padded_tokens(batch.padded_tokens))
        return step_breakdown(self.shard, self.calibration, padded)

    def notes(self, result: Result | None = None) -> list[str]:
        """What in the costs was borrowed, scaled or extrapolated, up to the sizes that `result` reached."""
        return cost_notes(self.shard, *(() if result is None else (int(np.max(size)) for size in result.largest)))


def deploy(
    model: str | Path | ModelShape,
    gpu: str | Path | Gpu | None = None,
    *,
    costs: str | Path | Costs | None = None,
    use_profile: bool = True,
    derived_terms: DerivedTerms | None = None,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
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
    """`model` on `gpu`, or on fitted `costs`. Settings and defaults are `vllm serve`'s.

    `gpu` is a name or a spec sheet. Its pack gives the costs, unless a profile of this very model is built in and
    `use_profile` is on. The link between GPUs is given as text with a unit, or in bytes per second and seconds.
    """
    model = (model if isinstance(model, ModelShape) else load_model(model)).quantized(quantization, kv_cache_dtype)
    costs = _chosen_costs(model, gpu, costs, tensor_parallel_size)
    if not use_profile:
        costs = dataclasses.replace(costs, model=None, by_degree={})
    shard = _shard(model, costs, tensor_parallel_size, derived_terms)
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
        sliding_window=model.sliding_window,
        sliding_layers=model.sliding_layers,
        full_layers=model.layers - model.sliding_layers,
        block_size=block_size,
        enable_prefix_caching=enable_prefix_caching,
        async_scheduling=async_scheduling,
    )
    scheduler.check()
    if num_gpu_blocks_override is None:
        blocks = kv_blocks(model, costs.gpu, tensor_parallel_size, block_size, gpu_memory_utilization, budget, seqs)
        scheduler = dataclasses.replace(scheduler, num_gpu_blocks=blocks)
    else:  # The weights must fit all the same.
        kv_blocks(model, costs.gpu, tensor_parallel_size, 1, 1.0, 1, 1)
    link = {
        "hb_bandwidth": parse_bandwidth(hb_bandwidth) if isinstance(hb_bandwidth, str) else hb_bandwidth,
        "hb_latency": parse_duration(hb_latency) if isinstance(hb_latency, str) else hb_latency,
    }
    deployment = Deployment(model, tensor_parallel_size, shard.kernels, costs.calibration, shard.hardware, scheduler)
    return deployment.replace(**{name: value for name, value in link.items() if value is not None})


def _chosen_costs(
    model: ModelShape, gpu: str | Path | Gpu | None, costs: str | Path | Costs | None, tensor_parallel_size: int
) -> Costs:
    if costs is not None and gpu is None:
        return costs if isinstance(costs, Costs) else load_costs(costs)
    if gpu is not None and costs is None:
        return builtin_costs(model, gpu if isinstance(gpu, Gpu) else load_gpu(gpu), tensor_parallel_size)
    raise InputError("Give either a GPU or its spec sheet (--gpu), or a cost file (--costs), which names its own GPU.")


def _shard(model: ModelShape, costs: Costs, tensor_parallel_size: int, terms: DerivedTerms | None) -> Shard:
    gpu, kernels = costs.gpu, costs.kernels(model, tensor_parallel_size)
    if tensor_parallel_size > gpu.hb_domain_size:
        raise InputError(
            f"Tensor parallelism across HB domains is not modelled, and {gpu.name} has {gpu.hb_domain_size} GPUs in "
            f"one. Lower --tensor-parallel-size {tensor_parallel_size}, or choose a GPU with a larger domain."
        )
    shard = Shard(model, tensor_parallel_size, kernels, hardware_of(gpu, costs.pack, terms))
    if shard.unmeasured and costs.pack is None and not gpu.has_spec_sheet:
        raise InputError(
            f"Nothing measures {', '.join(shard.unmeasured)} on {gpu.name}, and without its FLOP/s and memory "
            "bandwidth no pack can be scaled to it. Describe the GPU with a spec sheet."
        )
    return shard


def _check_amount(name: str, value: ArrayLike, may_be_zero: bool) -> None:
    if not isinstance(value, Tracer):
        amount = np.asarray(value)
        if not np.all(((amount >= 0) if may_be_zero else (amount > 0)) & (amount < math.inf)):
            raise InputError(f"{name} is {amount}; give a finite number {'of at least' if may_be_zero else 'above'} 0.")
