"""The critical path of an interleaved 1F1B iteration, and how much communication hides behind its compute.

The pipeline fills, runs its slowest stage once for each micro-batch and drains. Then the copies synchronise.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.training.communication import CommunicationTimes
from jaxsim.training.job import TracedJob
from jaxsim.training.layer import KernelTimes
from jaxsim.training.layout import (
    FULL,
    SELECTIVE,
    SHARDS_GRADIENTS,
    SHARDS_OPTIMIZER,
    SHARDS_WEIGHTS,
    Column,
    Layout,
    PerLayout,
)
from jaxsim.training.memory import GRADIENT_BYTES, OPTIMIZER_BYTES
from jaxsim.training.stage import Stage, all_to_alls, tp_tensors

# Adam reads and writes its state and writes the weight; the gradient is read for its norm and for Adam, then zeroed.
_UPDATE_BYTES = 2 * OPTIMIZER_BYTES + BYTES_PER_ELEMENT + 3 * GRADIENT_BYTES
# Unless the GEMM does it, a kernel reads each new gradient and adds it to the running sum.
_ACCUMULATION_BYTES = BYTES_PER_ELEMENT + 2 * GRADIENT_BYTES
# The first matrices of attention and of the MLP are about half of the weights' half of the backward pass.
_BACKWARD_SHARE_THAT_HIDES_TP = 1 / 4


class Breakdown(NamedTuple):
    """An iteration's time by its cause, in seconds. Communication counts only where compute does not hide it.

    Attributes:
        linear: The layers' GEMMs and experts.
        attention: The attention kernels.
        elementwise: Norms, residuals, activation functions and dropout.
        recompute: Forward kernels that run again.
        head: The output layer and the loss.
        tp: Tensor parallelism's collectives.
        cp: Context parallelism's keys and values.
        ep: Expert parallelism's all-to-alls.
        pp: Sends between stages, while the pipeline is full.
        bubble: Compute while the pipeline fills and drains.
        bubble_pp: Sends while it does.
        dp: Reducing gradients and gathering weights.
        optimizer: Adam's step.
    """

    linear: PerLayout
    attention: PerLayout
    elementwise: PerLayout
    recompute: PerLayout
    head: PerLayout
    tp: PerLayout
    cp: PerLayout
    ep: PerLayout
    pp: PerLayout
    bubble: PerLayout
    bubble_pp: PerLayout
    dp: PerLayout
    optimizer: PerLayout


def critical_path(
    job: TracedJob, layout: Layout, stage: Stage, kernels: KernelTimes, communication: CommunicationTimes
) -> Breakdown:
    """Join the times of kernels and of transfers into an iteration's."""
    scale, micro_batches = job.scale, stage.micro_batches
    compute_s = _layer_compute_s(job, layout, stage, kernels)
    exposed_s = _layer_exposed_s(job, layout, kernels, communication, compute_s)
    layer_compute_s = sum(compute_s.values())
    layer_s = layer_compute_s + sum(exposed_s.values())

    head_s = scale.matmul * kernels.head_s + scale.stream * kernels.loss_s
    bubble_stage_s = stage.layers * (layer_s if job.assumptions.tp_in_bubble else layer_compute_s)
    if job.assumptions.layers_only:
        layers, head_s = stage.layers, head_s / layout.pp
        bubble_stage_s += head_s
    else:
        is_last_slowest = head_s > stage.missing_layers * layer_s
        layers, head_s = stage.layers - is_last_slowest * stage.missing_layers, is_last_slowest * head_s

    stage_compute_s = layers * layer_compute_s
    # Each GPU of a TP group sends its part of a tensor; without sequence parallelism, the receivers then gather it.
    regather_s = communication.tp_gather_s * (layout.sequence_parallel == 0) * (layout.pp > 1)
    sends_s = 2 * layout.interleave * (communication.pp_hop_s + regather_s)
    # A plain 1F1B stage needs each message at once; an interleaved one has another chunk to work on.
    exposed_sends_s = _exposed_s(job, "pp", sends_s, stage_compute_s * (layout.interleave > 1))
    return Breakdown(
        **{name: micro_batches * layers * time_s for name, time_s in (compute_s | exposed_s).items()},
        head=micro_batches * head_s,
        pp=micro_batches * exposed_sends_s,
        bubble=(layout.pp - 1) / layout.interleave * bubble_stage_s,
        bubble_pp=2 * (communication.pp_traversal_s + (layout.pp - 1) * regather_s),
        dp=_data_parallel_s(job, layout, stage, communication, stage_compute_s),
        optimizer=scale.stream * kernels.byte_s * _UPDATE_BYTES * stage.held_weights(layout, SHARDS_OPTIMIZER),
    )


def _layer_compute_s(job: TracedJob, layout: Layout, stage: Stage, kernels: KernelTimes) -> dict[str, PerLayout]:
    """The kernels of one layer and micro-batch, forward and backward, by their field of `Breakdown`."""
    scale = job.scale
    attention_scale = scale.matmul if job.recipe.attention == "flash" else scale.unfused_attention
    attention_s, linear_s = attention_scale * kernels.attention_forward_s, scale.matmul * kernels.linear_forward_s
    stream_s = scale.stream * (kernels.inner_stream_s + kernels.outer_stream_s / layout.sequence_parallel_size)
    elementwise_s = 3 * stream_s  # The backward pass moves twice as much.
    if not job.recipe.gradient_accumulation_fusion:
        elementwise_s += scale.stream * kernels.byte_s * _ACCUMULATION_BYTES * stage.weights / stage.layers
    selective_s = job.assumptions.recomputed_attention_passes * attention_s * (layout.recompute == SELECTIVE)
    return {
        "linear": linear_s + scale.matmul * kernels.linear_backward_s,
        "attention": attention_s + attention_scale * kernels.attention_backward_s,
        "elementwise": elementwise_s,
        "recompute": jnp.where(layout.recompute == FULL, linear_s + attention_s + stream_s, selective_s),
    }


def _layer_exposed_s(
    job: TracedJob,
    layout: Layout,
    kernels: KernelTimes,
    communication: CommunicationTimes,
    compute_s: dict[str, PerLayout],
) -> dict[str, PerLayout]:
    """What compute does not hide of one layer's collectives. No two of them hide behind the same kernel."""
    overlap, tensors = job.recipe.overlap, tp_tensors(job.model, layout)
    reduce_s = jnp.where(layout.sequence_parallel, communication.tp_scatter_s, communication.tp_all_reduce_s)
    tp_s = layout.layer_passes * tensors * (reduce_s + layout.sequence_parallel * communication.tp_gather_s)
    tp_hidden_s = jnp.zeros(())
    if "tp" in overlap or "tp-backward" in overlap:
        backward_s = job.scale.matmul * kernels.linear_backward_s
        tp_hidden_s = jnp.minimum(tensors * reduce_s, _BACKWARD_SHARE_THAT_HIDES_TP * backward_s)
    if "tp" in overlap:  # Megatron-LM pipelines only the collectives of sequence parallelism.
        tp_hidden_s = jnp.where(layout.sequence_parallel, jnp.minimum(tp_s, compute_s["linear"]), tp_hidden_s)
    cp_s = layout.kv_passes * communication.cp_gather_s
    ep_s = layout.layer_passes * all_to_alls(job.model) * communication.ep_all_to_all_s
    return {
        "tp": tp_s - tp_hidden_s,
        "cp": _exposed_s(job, "cp", cp_s, compute_s["attention"]),
        "ep": _exposed_s(job, "ep", ep_s, layout.can_overlap_ep * (compute_s["linear"] - tp_hidden_s)),
    }


def _data_parallel_s(
    job: TracedJob, layout: Layout, stage: Stage, communication: CommunicationTimes, stage_compute_s: PerLayout
) -> PerLayout:
    """ZeRO 2 reduces gradients after each micro-batch, and ZeRO 3 also gathers weights for each of its two passes."""
    is_unsharded = layout.zero_stage < SHARDS_OPTIMIZER
    shards_gradients, shards_weights = layout.zero_stage >= SHARDS_GRADIENTS, layout.zero_stage >= SHARDS_WEIGHTS
    reduce_s = jnp.where(shards_gradients, communication.dp_layer_scatters_s, communication.dp_scatter_s)
    reduce_s = jnp.where(is_unsharded, communication.dp_all_reduce_s, reduce_s)
    gather_s = jnp.where(shards_weights, communication.dp_layer_gathers_s, communication.dp_gather_s)
    gather_s = jnp.where(is_unsharded, 0.0, gather_s)
    # One layer's transfer has nothing to hide behind: the first forward, and the last backward.
    hideable = 1 - 1 / stage.layers

    def exposed_s(time_s: PerLayout, window_s: PerLayout, is_repeated: Column) -> PerLayout:
        once_s = _exposed_s(job, "dp", time_s, hideable * jnp.minimum(window_s, time_s))
        return once_s * jnp.where(is_repeated, stage.micro_batches, 1)

    forward_s = exposed_s(gather_s, stage_compute_s / 3, shards_weights)
    backward_s = exposed_s(reduce_s + gather_s * shards_weights, stage_compute_s * 2 / 3, shards_gradients)
    return forward_s + backward_s + communication.embedding_s


def _exposed_s(job: TracedJob, name: str, time_s: PerLayout, window_s: PerLayout) -> PerLayout:
    """The overlap rule: a transfer that the recipe overlaps costs only what outlasts `window_s` of compute."""
    return jnp.maximum(time_s - window_s, 0) if name in job.recipe.overlap else time_s
