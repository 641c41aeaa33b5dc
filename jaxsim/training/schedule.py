"""The critical path of an interleaved 1F1B iteration: fill the pipeline, run its slowest stage, drain, synchronise."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.training.job import Job
from jaxsim.training.layer import KernelTimes
from jaxsim.training.layout import FULL, SELECTIVE, Layout
from jaxsim.training.memory import GRADIENT_BYTES, OPTIMIZER_BYTES, Weights
from jaxsim.training.stage import PerLayout, Stage
from jaxsim.training.transfers import Transfers, all_to_alls, tp_tensors

# Adam reads and writes its state and writes the weight; the gradient is read for its norm and for Adam, then zeroed.
_UPDATE_BYTES = 2 * OPTIMIZER_BYTES + BYTES_PER_ELEMENT + 3 * GRADIENT_BYTES
# Unless the GEMM does it, a kernel reads each new gradient and adds it to the running sum.
_ACCUMULATION_BYTES = BYTES_PER_ELEMENT + 2 * GRADIENT_BYTES


class Breakdown(NamedTuple):
    """Seconds on the critical path, which sum to the iteration's. Of communication, only what compute does not hide."""

    linear: PerLayout  # The layers' GEMMs and experts.
    attention: PerLayout
    elementwise: PerLayout
    recompute: PerLayout
    head: PerLayout
    tp: PerLayout
    cp: PerLayout
    ep: PerLayout
    pp: PerLayout  # Between stages, while the pipeline is full.
    bubble: PerLayout
    bubble_pp: PerLayout  # Between stages, while it fills and drains.
    dp: PerLayout
    optimizer: PerLayout


def breakdown(
    job: Job, layout: Layout, stage: Stage, weights: Weights, kernels: KernelTimes, transfers: Transfers
) -> Breakdown:
    scale, micro_batches = job.scale, stage.micro_batches
    compute_s = _layer_compute_s(job, layout, stage, weights, kernels)
    waits_s = _layer_waits_s(job, layout, kernels, transfers, compute_s)
    layer_compute_s = sum(compute_s.values())
    layer_s = layer_compute_s + sum(waits_s.values())

    head_s = scale.matmul * kernels.head_s + scale.stream * kernels.loss_s
    bubble_stage_s = stage.layers * (layer_s if job.assumptions.tp_in_bubble else layer_compute_s)
    if job.assumptions.layers_only:
        layers, head_s = stage.layers, head_s / layout.pp
        bubble_stage_s += head_s
    else:
        is_last_slowest = head_s > stage.spare_layers * layer_s
        layers, head_s = stage.layers - is_last_slowest * stage.spare_layers, is_last_slowest * head_s

    stage_compute_s = layers * layer_compute_s
    # A plain 1F1B stage needs each message at once; an interleaved one has another chunk to work on.
    # Each GPU of a TP group sends its part of a tensor; without sequence parallelism, the receivers then gather it.
    regather_s = transfers.tp_gather_s * (layout.sequence_parallel == 0) * (layout.pp > 1)
    sends_s = 2 * layout.interleave * (transfers.pp_hop_s + regather_s)
    return Breakdown(
        **{name: micro_batches * layers * time_s for name, time_s in (compute_s | waits_s).items()},
        head=micro_batches * head_s,
        pp=micro_batches * _exposed_s(job, "pp", sends_s, stage_compute_s * (layout.interleave > 1)),
        bubble=(layout.pp - 1) / layout.interleave * bubble_stage_s,
        bubble_pp=2 * (transfers.pp_traversal_s + (layout.pp - 1) * regather_s),
        dp=_data_parallel_s(job, layout, stage, transfers, stage_compute_s),
        optimizer=scale.stream * kernels.byte_s * _UPDATE_BYTES * weights.held(layout, 1),
    )


def _layer_compute_s(
    job: Job, layout: Layout, stage: Stage, weights: Weights, kernels: KernelTimes
) -> dict[str, PerLayout]:
    """One layer and micro-batch, forward and backward."""
    scale = job.scale
    attention_scale = scale.matmul if job.recipe.attention == "flash" else scale.unfused_attention
    attention_s, linear_s = attention_scale * kernels.attention_forward_s, scale.matmul * kernels.linear_forward_s
    stream_s = scale.stream * (kernels.inner_stream_s + kernels.outer_stream_s / layout.outer_split)
    accumulated = (weights.shared + weights.experts) / stage.layers * (not job.recipe.gradient_accumulation_fusion)
    selective_s = job.assumptions.recomputed_attention_passes * attention_s * (layout.recompute == SELECTIVE)
    return {
        "linear": linear_s + scale.matmul * kernels.linear_backward_s,
        "attention": attention_s + attention_scale * kernels.attention_backward_s,
        "elementwise": 3 * stream_s + scale.stream * kernels.byte_s * _ACCUMULATION_BYTES * accumulated,
        "recompute": jnp.where(layout.recompute == FULL, linear_s + attention_s + stream_s, selective_s),
    }


def _layer_waits_s(
    job: Job, layout: Layout, kernels: KernelTimes, transfers: Transfers, compute_s: dict[str, PerLayout]
) -> dict[str, PerLayout]:
    """The same for its collectives. No two of them hide behind the same kernel."""
    reduce_s = jnp.where(layout.sequence_parallel, transfers.tp_scatter_s, transfers.tp_all_reduce_s)
    tensors = tp_tensors(job.model, layout)
    tp_s = layout.layer_passes * tensors * (reduce_s + layout.sequence_parallel * transfers.tp_gather_s)
    # The first matrices of attention and of the MLP are about half of the weights' half of the backward pass.
    hides_backward = bool({"tp", "tp-backward"} & set(job.recipe.overlap))
    tp_hidden_s = jnp.minimum(tensors * reduce_s, hides_backward * job.scale.matmul * kernels.linear_backward_s / 4)
    if "tp" in job.recipe.overlap:  # Megatron-LM pipelines only the collectives of sequence parallelism.
        tp_hidden_s = jnp.where(layout.sequence_parallel, jnp.minimum(tp_s, compute_s["linear"]), tp_hidden_s)
    cp_s = layout.kv_passes * transfers.cp_gather_s
    ep_s = layout.layer_passes * all_to_alls(job.model) * transfers.ep_all_to_all_s
    return {
        "tp": tp_s - tp_hidden_s,
        "cp": _exposed_s(job, "cp", cp_s, compute_s["attention"]),
        "ep": _exposed_s(job, "ep", ep_s, layout.can_overlap_ep * (compute_s["linear"] - tp_hidden_s)),
    }


def _data_parallel_s(
    job: Job, layout: Layout, stage: Stage, transfers: Transfers, stage_compute_s: PerLayout
) -> PerLayout:
    """ZeRO 2 reduces gradients after each micro-batch, and ZeRO 3 also gathers weights for each of its two passes."""
    zero = layout.zero_stage
    forward_s, backward_s = stage_compute_s / 3, stage_compute_s * 2 / 3
    reduce_s = jnp.select(
        [zero == 0, zero == 1], [transfers.dp_all_reduce_s, transfers.dp_scatter_s], transfers.dp_layer_scatters_s
    )
    gather_s = jnp.select([zero == 0, zero < 3], [0.0, transfers.dp_gather_s], transfers.dp_layer_gathers_s)
    # One layer's transfer has nothing to hide behind: the first forward, and the last backward.
    hideable = 1 - 1 / stage.layers

    def exposed_s(time_s: PerLayout, window_s: PerLayout) -> PerLayout:
        return _exposed_s(job, "dp", time_s, hideable * jnp.minimum(window_s, time_s))

    before_s = exposed_s(gather_s, forward_s) * jnp.where(zero >= 3, stage.micro_batches, 1)
    after_s = exposed_s(reduce_s + gather_s * (zero >= 3), backward_s) * jnp.where(zero >= 2, stage.micro_batches, 1)
    return before_s + after_s + transfers.embedding_s


def _exposed_s(job: Job, name: str, time_s: PerLayout, window_s: PerLayout) -> PerLayout:
    return jnp.maximum(time_s - window_s, 0) if name in job.recipe.overlap else time_s
