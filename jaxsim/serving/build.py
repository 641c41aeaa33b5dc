"""From settings to a checked `Deployment`."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jaxsim.costs import Calibration, Costs, DerivedTerms, KernelCosts, builtin_costs, load_costs
from jaxsim.costs.calibration import stacked
from jaxsim.costs.numbers import as_float
from jaxsim.costs.servers import server_fit
from jaxsim.costs.shipped import related_profile
from jaxsim.errors import InputError
from jaxsim.serving.cluster import MAX_RANKS, Router
from jaxsim.serving.deployment import PADDED_NUM_SEQS, Deployment, LinkGiven
from jaxsim.serving.engines import DEFAULT_ENGINE
from jaxsim.serving.operating_cost import DeploymentPrices, assumed_usd_per_hour
from jaxsim.serving.scheduler import MAX_LIMIT
from jaxsim.serving.settings import fields_stored_in
from jaxsim.settings import SERVING_SETTINGS, GpuConfig, NetworkConfig, ServingConfig, takes_settings
from jaxsim.specs import Gpu, ModelShape, Parallelism, kv_blocks, load_gpu, load_model
from jaxsim.specs.names import suggest
from jaxsim.specs.parallelism import check_count
from jaxsim.step import Hardware, Shard, hardware_of
from jaxsim.topology import Fabric, Prices, make_fabric, make_prices
from jaxsim.topology.fabric import MAX_GPUS


@takes_settings(SERVING_SETTINGS)
def deploy(model: str | Path | ModelShape, gpu: str | Path | Gpu | None = None, **settings: Any) -> Deployment:
    """Put a model on GPUs, as `vllm serve` would with these settings. Give either `gpu` or `costs`.

    Args:
        {settings}

    Returns:
        The deployment, for `simulate`. Its `replace` varies it, also under `jit`, `vmap` and `grad`.

    Raises:
        InputError: If a setting is unknown or invalid, or the model does not fit. It says what to change.
    """
    engine, given = DEFAULT_ENGINE, _checked({"model": model, "gpu": gpu, **settings})
    config = ServingConfig.of(engine.defaults() | given)
    shape = model if isinstance(model, ModelShape) else load_model(model)
    shape = shape.quantized(config.model.quantization, config.cache.kv_cache_dtype)
    parallelism = _parallelism(config, shape)
    lockstep_ranks = parallelism.of_one_engine(shape)
    costs = _chosen_costs(config.gpu, shape, lockstep_ranks)
    scheduler = engine.scheduler(config, shape, costs.gpu, lockstep_ranks)
    return Deployment(
        model=shape,
        engine=engine,
        parallelism=parallelism,
        replicas=config.router.replicas,
        kernels=costs.kernels,
        calibration=costs.calibration,
        hardware=costs.hardware,
        reference=costs.reference,
        fabric=_fabric(config.network, costs, config.router.replicas * parallelism.gpus),
        scheduler=scheduler,
        router=Router(**fields_stored_in("router", config)),
        prices=_prices(config, given, costs.gpu),
        padded_num_seqs=max(PADDED_NUM_SEQS, 1 << (int(scheduler.max_num_seqs) - 1).bit_length()),
        link_given=LinkGiven.among(given).value,
        gpu_memory_utilization=config.cache.gpu_memory_utilization,
        most_gpu_blocks=_most_gpu_blocks(config, shape, costs.gpu, lockstep_ranks),
    )


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that are not None, each checked by itself."""
    given = {}
    for name, value in settings.items():
        if name not in SERVING_SETTINGS:
            raise InputError(f"Unknown setting {name!r}. {suggest(name, SERVING_SETTINGS)}")
        setting = SERVING_SETTINGS[name]
        if (value := setting.checked(value, setting.flag)) is not None:
            given[name] = value
    return given


def _parallelism(config: ServingConfig, model: ModelShape) -> Parallelism:
    parallel = config.parallel
    parallelism = Parallelism(
        tensor=parallel.tensor_parallel_size,
        pipeline=parallel.pipeline_parallel_size,
        data=parallel.data_parallel_size,
        expert=parallel.enable_expert_parallel,
        all2all_backend=parallel.all2all_backend,
        expert_skew=parallel.expert_skew,
    )
    parallelism.check(model)
    check_count("--replicas", config.router.replicas, MAX_RANKS // parallelism.data)
    return parallelism


class _ChosenCosts(NamedTuple):
    """All that prices a step, as a `Deployment` keeps it."""

    gpu: Gpu
    kernels: KernelCosts
    hardware: Hardware
    reference: Shard | None
    calibration: Calibration


def _chosen_costs(config: GpuConfig, model: ModelShape, parallelism: Parallelism) -> _ChosenCosts:
    """A cost file's costs or the GPU's built-in ones, with what a related profile and the shipped calibration add."""
    costs, degree = _given_costs(config, model, parallelism.tensor), parallelism.tensor
    profile = costs if config.gpu is None else related_profile(model, costs.gpu)
    if not config.use_profile:
        profile = None
        costs = dataclasses.replace(costs, model=None, by_degree={})
    kernels, hardware = costs.kernels(model, degree), hardware_of(costs.gpu, costs.pack, config.derived_terms)

    reference = None
    if profile is not None and not costs.covers(model, degree):
        reference = _reference(profile, model, parallelism, config.derived_terms)
    if reference is not None and _has_same_attention(reference, Shard(model, parallelism, kernels, hardware)):
        kernels = KernelCosts(attention=reference.kernels.attention, measured=reference.kernels.measured)

    shard = Shard(model, parallelism, kernels, hardware, reference=reference)
    if shard.unmeasured and costs.pack is None and not costs.gpu.has_spec_sheet:
        raise InputError(
            f"Nothing measures {', '.join(shard.unmeasured)} on {costs.gpu.name}, and without its FLOP/s and memory "
            "bandwidth no pack can be scaled to it. Describe the GPU with a spec sheet."
        )
    calibration = stacked(server_fit().calibration(shard.server_groups), costs.calibration)
    return _ChosenCosts(costs.gpu, kernels, hardware, reference, calibration)


def _given_costs(config: GpuConfig, model: ModelShape, tensor_parallel_size: int) -> Costs:
    gpu, costs = config.gpu, config.costs
    if costs is not None and gpu is None:
        return costs if isinstance(costs, Costs) else load_costs(costs)
    if gpu is not None and costs is None:
        return builtin_costs(model, gpu if isinstance(gpu, Gpu) else load_gpu(gpu), tensor_parallel_size)
    raise InputError("Give either a GPU or its spec sheet (--gpu), or a cost file (--costs), which names its own GPU.")


def _reference(profile: Costs, model: ModelShape, parallelism: Parallelism, terms: DerivedTerms | None) -> Shard | None:
    """`model` as `profile` measured it, if it did."""
    if (degree := profile.nearest_degree(model, parallelism.tensor)) is None or profile.model is None:
        return None
    precisions = ("precision", "expert_precision", "other_precisions", "kv_precision")
    profiled = dataclasses.replace(model, **{name: getattr(profile.model, name) for name in precisions})
    hardware = hardware_of(profile.gpu, profile.pack, terms)
    return Shard(profiled, dataclasses.replace(parallelism, tensor=degree), profile.kernels(profiled, degree), hardware)


def _has_same_attention(one: Shard, other: Shard) -> bool:
    return (one.hardware.gpu.name, one.attention_shape()) == (other.hardware.gpu.name, other.attention_shape())


def _fabric(network: NetworkConfig, costs: _ChosenCosts, gpus: int) -> Fabric:
    """The network of the whole cluster, which has at least the deployment's `gpus` and one switch's."""
    check_count("The number of GPUs", gpus, MAX_GPUS)
    if network.cluster_gpus is not None:
        check_count("--cluster-gpus", network.cluster_gpus, MAX_GPUS)
    return make_fabric(
        costs.gpu,
        max(gpus, min(network.radix, MAX_GPUS), network.cluster_gpus or 0),
        kind=network.fabric,
        hb_domain_size=network.hb_domain_size or costs.gpu.hb_domain_size,
        hb_bandwidth=network.hb_bandwidth,
        hb_latency=network.hb_latency,
        nic_bandwidth=network.nic_bandwidth,
        nic_latency=network.nic_latency,
        radix=network.radix,
        oversubscription=network.oversubscription,
        pack=costs.hardware.source,
        whole_domains=False,
    )


def _prices(config: ServingConfig, given: dict[str, Any], gpu: Gpu) -> DeploymentPrices:
    fields = fields_stored_in("prices", config)
    for name, assumed in ("gpu_usd_per_hour", assumed_usd_per_hour(gpu)), ("gpu_power_w", gpu.power_w or None):
        fields.setdefault(name, None if assumed is None else as_float(assumed))
    network = config.price.prices or Prices()
    if by_name := {field.name: given[field.name] for field in dataclasses.fields(Prices) if field.name in given}:
        checked = make_prices(**by_name)
        network = dataclasses.replace(network, **{name: getattr(checked, name) for name in by_name})
    fields["network"] = network
    return DeploymentPrices(**fields)


def _most_gpu_blocks(config: ServingConfig, model: ModelShape, gpu: Gpu, parallelism: Parallelism) -> int:
    """What all of the GPU's memory holds, if the KV blocks were given. The weights must fit all the same."""
    if config.cache.num_gpu_blocks_override is None:
        return MAX_LIMIT
    tokens = kv_blocks(
        model, gpu, parallelism, block_size=1, gpu_memory_utilization=1.0, max_num_batched_tokens=1, max_num_seqs=1
    )
    return tokens // config.cache.block_size
