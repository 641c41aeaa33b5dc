"""From `vllm serve`'s settings to a checked `Deployment`."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxsim.costs import Costs, DerivedTerms, KernelCosts, builtin_costs, load_costs
from jaxsim.costs.calibration import stacked
from jaxsim.costs.servers import server_fit
from jaxsim.costs.shipped import related_profile
from jaxsim.errors import InputError, check_types
from jaxsim.serving.cluster import MAX_RANKS, Router
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.limits import with_limits
from jaxsim.serving.operating_cost import DeploymentPrices, assumed_usd_per_hour
from jaxsim.serving.scheduler import MAX_LIMIT, Scheduler
from jaxsim.serving.settings import number
from jaxsim.specs import Gpu, ModelShape, Parallelism, kv_blocks, load_gpu, load_model
from jaxsim.specs.parallelism import GATHERING, HIGH_THROUGHPUT, check_count
from jaxsim.step import Shard, hardware_of
from jaxsim.topology import Prices, make_fabric
from jaxsim.topology.fabric import MAX_GPUS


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
    pipeline_parallel_size: int = 1,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    all2all_backend: str = GATHERING,
    expert_skew: float | None = None,
    replicas: int = 1,
    router: str = "load",
    router_load_weight: float | None = None,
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
    hb_domain_size: int | None = None,
    hb_bandwidth: str | float | None = None,
    hb_latency: str | float | None = None,
    nic_bandwidth: str | float | None = None,
    nic_latency: str | float | None = None,
    fabric: str = "rail-optimized",
    radix: int = 64,
    oversubscription: float = 1.0,
    cluster_gpus: int | None = None,
    gpu_usd_per_hour: float | None = None,
    gpu_power_w: float | None = None,
    amortization_years: float = 4.0,
    prices: Prices | None = None,
) -> Deployment:
    """`model` on `gpu`, or on fitted `costs`. Settings and defaults are `vllm serve`'s.

    `gpu` is a name or a spec sheet. Its pack gives the costs, unless a profile of this very model is built in and
    `use_profile` is on. Links are the GPU's unless given, as text with a unit or in bytes per second and seconds.
    The deployment pays for its share of a network of `cluster_gpus`: at least its own, and one switch's.
    """
    check_types(deploy, locals())
    model = (model if isinstance(model, ModelShape) else load_model(model)).quantized(quantization, kv_cache_dtype)
    degrees = tensor_parallel_size, pipeline_parallel_size, data_parallel_size
    parallelism = Parallelism(*degrees, enable_expert_parallel, all2all_backend, expert_skew)
    parallelism.check(model)
    check_count("--replicas", replicas, MAX_RANKS // data_parallel_size)
    costs = _chosen_costs(model, gpu, costs, tensor_parallel_size)
    profile = costs if gpu is None else related_profile(model, costs.gpu)
    if not use_profile:
        profile = None
        costs = dataclasses.replace(costs, model=None, by_degree={})
    kernels, hardware = costs.kernels(model, tensor_parallel_size), hardware_of(costs.gpu, costs.pack, derived_terms)
    engine, reference = parallelism.of_one_engine(model), None
    if profile is not None and not costs.covers(model, tensor_parallel_size):
        reference = _reference(profile, model, engine, derived_terms)
    if reference is not None and _has_same_attention(reference, Shard(model, engine, kernels, hardware)):
        kernels = KernelCosts(attention=reference.kernels.attention, measured=reference.kernels.measured)
    switches = Scheduler(
        max_num_seqs=0,
        max_num_batched_tokens=0,
        num_gpu_blocks=0,
        max_model_len=0,
        long_prefill_token_threshold=long_prefill_token_threshold or None,
        enable_chunked_prefill=enable_chunked_prefill,
        enforce_eager=enforce_eager or all2all_backend == HIGH_THROUGHPUT,  # vLLM cannot capture those kernels.
        sliding_window=model.sliding_window,
        sliding_layers=model.sliding_layers,
        full_layers=model.layers - model.sliding_layers,
        block_size=block_size,
        enable_prefix_caching=enable_prefix_caching,
        async_scheduling=async_scheduling,
    )
    scheduler = with_limits(
        switches,
        model,
        costs.gpu,
        engine,
        gpu_memory_utilization,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_model_len=max_model_len,
        num_gpu_blocks=num_gpu_blocks_override,
    )
    most_blocks = MAX_LIMIT
    if num_gpu_blocks_override is not None:  # The weights must fit all the same.
        most_blocks = kv_blocks(model, costs.gpu, engine, 1, 1.0, 1, 1) // block_size
    network = make_fabric(
        costs.gpu,
        _network_gpus(replicas * parallelism.gpus, radix, cluster_gpus),
        kind=fabric,
        hb_domain_size=costs.gpu.hb_domain_size if hb_domain_size is None else hb_domain_size,
        hb_bandwidth=hb_bandwidth,
        hb_latency=hb_latency,
        nic_bandwidth=nic_bandwidth,
        nic_latency=nic_latency,
        radix=radix,
        oversubscription=oversubscription,
        pack=hardware.source,
        whole_domains=False,
    )
    usd_per_hour = assumed_usd_per_hour(costs.gpu) if gpu_usd_per_hour is None else gpu_usd_per_hour
    power_w = (costs.gpu.power_w or None) if gpu_power_w is None else gpu_power_w
    all_prices = DeploymentPrices(
        None if usd_per_hour is None else number("gpu_usd_per_hour", usd_per_hour),
        None if power_w is None else number("gpu_power_w", power_w),
        number("amortization_years", amortization_years),
        prices or Prices(),
    )
    deployment = Deployment(
        model,
        parallelism,
        replicas,
        kernels,
        costs.calibration,
        hardware,
        network,
        scheduler,
        _router(router, router_load_weight),
        all_prices,
        reference=reference,
        gpu_memory_utilization=gpu_memory_utilization,
        most_gpu_blocks=most_blocks,
        padded_num_seqs=max(1024, 1 << (int(scheduler.max_num_seqs) - 1).bit_length()),
    ).with_links_given(hb_domain_size=hb_domain_size, nic_bandwidth=nic_bandwidth, nic_latency=nic_latency)
    if (unmeasured := deployment.shard.unmeasured) and costs.pack is None and not costs.gpu.has_spec_sheet:
        raise InputError(
            f"Nothing measures {', '.join(unmeasured)} on {costs.gpu.name}, and without its FLOP/s and memory "
            "bandwidth no pack can be scaled to it. Describe the GPU with a spec sheet."
        )
    shipped = server_fit().calibration(deployment.shard.server_groups)
    return dataclasses.replace(deployment, calibration=stacked(shipped, costs.calibration))


def _reference(profile: Costs, model: ModelShape, engine: Parallelism, terms: DerivedTerms | None) -> Shard | None:
    """`model` as `profile` measured it, if it did."""
    if (degree := profile.nearest_degree(model, engine.tensor)) is None or profile.model is None:
        return None
    precisions = ("precision", "expert_precision", "other_precisions", "kv_precision")
    profiled = dataclasses.replace(model, **{name: getattr(profile.model, name) for name in precisions})
    hardware = hardware_of(profile.gpu, profile.pack, terms)
    return Shard(profiled, dataclasses.replace(engine, tensor=degree), profile.kernels(profiled, degree), hardware)


def _has_same_attention(one: Shard, other: Shard) -> bool:
    return (one.hardware.gpu.name, one.attention_shape()) == (other.hardware.gpu.name, other.attention_shape())


def _network_gpus(gpus: int, radix: int, cluster_gpus: int | None) -> int:
    check_count("The number of GPUs", gpus, MAX_GPUS)
    if cluster_gpus is not None:
        check_count("--cluster-gpus", cluster_gpus, MAX_GPUS)
    return max(gpus, min(radix, MAX_GPUS), cluster_gpus or 0)


def _router(policy: Any, load_weight: float | None) -> Router:
    router = Router(policy)
    weight = router.load_weight_tokens if load_weight is None else load_weight
    return Router(policy, number("router_load_weight", weight))


def _chosen_costs(
    model: ModelShape, gpu: str | Path | Gpu | None, costs: str | Path | Costs | None, tensor_parallel_size: int
) -> Costs:
    if costs is not None and gpu is None:
        return costs if isinstance(costs, Costs) else load_costs(costs)
    if gpu is not None and costs is None:
        return builtin_costs(model, gpu if isinstance(gpu, Gpu) else load_gpu(gpu), tensor_parallel_size)
    raise InputError("Give either a GPU or its spec sheet (--gpu), or a cost file (--costs), which names its own GPU.")
