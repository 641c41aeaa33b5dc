"""Sentences on what in a step's cost was borrowed, scaled or extrapolated."""

import dataclasses

import jax
import numpy as np

from jaxsim.costs import outside_measured_range
from jaxsim.costs.median_pack import MedianPack
from jaxsim.costs.pack import COLLECTIVES, GpuPack, spec_sheet
from jaxsim.costs.pack.served import served_notes
from jaxsim.costs.pack.shape import Shape
from jaxsim.specs.parallelism import GATHERING
from jaxsim.step.communication import exchanges
from jaxsim.step.experts import pack_tokens
from jaxsim.step.shard import Shard


def cost_notes(shard: Shard, context: int = 0, step_tokens: int = 0, sequences: int = 0) -> list[str]:
    """For a run that reaches these sizes; 0 is for one that is not known."""
    notes = outside_measured_range(shard.kernels, context, step_tokens, sequences)
    pack, parallelism = shard.hardware.source, shard.parallelism
    if shard.kernels.moe is not None and (parallelism.expert or parallelism.data > 1) and parallelism.expert_gpus > 1:
        notes.append("The MoE layer was not measured under this split; it is priced by the busiest GPU's share.")
    if shard.unmeasured:
        notes += _sources(shard)
        # Under the name of the GPU that was measured, so that `_sources` is not repeated for each operator.
        if is_scaled(shard):
            pack = pack.scaled_to(dataclasses.replace(spec_sheet(shard.hardware.gpu), name=pack.spec.name))
        for shape, sizes in _pack_shapes(shard, context, step_tokens, sequences):
            notes += served_notes(pack, shape, **{name: size for name, size in sizes.items() if size})
    else:
        pack = shard.hardware.pack
    return list(dict.fromkeys(notes + _exchange_notes(shard, pack)))


def _exchange_notes(shard: Shard, pack: GpuPack) -> list[str]:
    parallelism, notes = shard.parallelism, []
    if shard.fabric is None:
        return []
    domain = int(shard.fabric.hb_domain_size)
    data = min(parallelism.data, max(domain // (parallelism.tensor * parallelism.pipeline), 1))
    tensor = min(parallelism.tensor, domain)
    in_domain = {"tensor": tensor, "data": data, "expert": tensor * data}
    for exchange in exchanges(shard.model, parallelism):
        if exchange.kind in COLLECTIVES:
            notes += pack.collective_notes(exchange.kind, in_domain[exchange.over])
    bytes_per_s, rated_bytes_per_s = (
        shard.fabric.hb.bandwidth_bytes_per_s,
        shard.hardware.gpu.link_bandwidth_bytes_per_s,
    )
    if parallelism.gpus > 1 and bytes_per_s < shard.fabric.least_rating_bytes_per_s:
        notes.append(
            f"On PCIe, {bytes_per_s / 1e9:g} GB/s is taken as the rate that this host sustains: it caps what was "
            f"measured on a link rated {rated_bytes_per_s / 1e9:g} GB/s. Give a slower rating in a spec sheet."
        )
    if parallelism.all2all_backend != GATHERING:
        notes.append(f"{parallelism.all2all_backend} was not measured: it is priced by its bytes and its hops.")
    if parallelism.gpus > domain:
        notes.append(
            f"An engine's {parallelism.gpus:,} GPUs span HB domains of {domain:,}. Times across NICs rest on messages "
            "of 32 MiB and more, measured on one cluster."
        )
    return notes


def is_scaled(shard: Shard) -> bool:
    """Whether the GPU's name or speeds are not those that its pack was measured with."""
    hardware, measured = shard.hardware, shard.hardware.source.spec
    ours = hardware.gpu.name, *jax.device_get((hardware.flops_per_s, hardware.memory_bandwidth_bytes_per_s))
    return hardware.gpu.has_spec_sheet and ours != (measured.name, measured.flops_per_s, measured.hbm_bytes_per_s)


def _sources(shard: Shard) -> list[str]:
    kernels, gpu, source = shard.kernels, shard.hardware.gpu.name, shard.hardware.source.spec.name
    notes = []
    if (reference := shard.reference) is not None:
        notes.append(
            f"The model's profile is of {'/'.join(sorted(reference.model.precisions))} at TP "
            f"{reference.parallelism.tensor} on {reference.hardware.gpu.name}. It is scaled to this case by the pack."
        )
    elif any(kernels.families.values()):
        notes.append(f"The profile lacks {', '.join(shard.unmeasured)}; those come from the pack.")
    if isinstance(shard.hardware.source, MedianPack):
        notes.append(
            f"{gpu} has no pack, and its spec sheet names none: each operator takes the median of the built-in packs, "
            f"scaled to that sheet. Further notes are for the nearest, {source}."
        )
    elif is_scaled(shard):
        notes.append(f"The pack is scaled from {source} to the spec sheet of {gpu}, on which it was not measured.")
    derived = ["norms, RoPE and activations"] if kernels.layer is None else []
    derived += ["the sampler"] if kernels.head is None else []
    derived += ["cached prefixes"] if kernels.attention.prefill is None else []
    mixed = ["mixed batches"] if kernels.attention.mixed is None else []
    mixed += ["unequal contexts"] if kernels.attention.decode is None else []
    if shard.runs_flash_attention_2:
        derived += mixed
    elif mixed:
        notes.append(
            f"Not measured with this attention kernel, and priced as the sum of their parts: {'; '.join(mixed)}."
        )
    if derived:
        notes.append(f"Derived from the work done, and not measured for this model and GPU: {'; '.join(derived)}.")
    return notes


def _pack_shapes(shard: Shard, context: int, tokens: int, sequences: int) -> list[tuple[Shape, dict[str, int]]]:
    """What the pack prices, each with the largest sizes that it was asked for."""
    model, kernels = shard.model, shard.kernels
    by_tokens = {"tokens": tokens}
    attended = {"tokens": min(tokens, context), "decodes": sequences, "context_max": context}
    shapes: list[tuple[Shape, dict[str, int]]] = [(gemm.shape, by_tokens) for gemm in shard.gemms.values()]
    if kernels.head is None:
        shapes.append((shard.head_shape, {"tokens": sequences}))
    if model.experts and kernels.moe is None:
        moe_tokens = pack_tokens(shard, np.array(tokens * shard.parallelism.data))
        shapes.append((shard.moe_shape, {"tokens": int(moe_tokens)}))
    if None in (kernels.attention.prefill, kernels.attention.decode) and model.sliding_layers < model.layers:
        shapes.append((shard.attention_shape(), attended))
    if window := model.sliding_window:
        shapes.append((shard.attention_shape(window), attended | {"context_max": min(context, window)}))
    return shapes
