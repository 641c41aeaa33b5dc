"""What one GPU holds of an average layer and of the head, and how long its kernels take for one micro-batch.

Packs take shapes on the host, so this is worked out there, once for each distinct split of a layer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim.costs import KernelCosts
from jaxsim.costs.pack import GemmShape, MoeShape
from jaxsim.costs.pack.shape import Shape
from jaxsim.specs import BYTES_PER_ELEMENT, ModelShape, Parallelism, Precision
from jaxsim.step import Shard
from jaxsim.training.flops import expert_weights, forward_flops, shared_matrices, shared_weights
from jaxsim.training.job import Job

Values = Float[Any, "*#splits"]

_FLASH_BACKWARD = 2.5  # Five GEMMs against the forward pass's two, as it works out the scores again.
# Each 16-bit score is read and written by the softmax, and again by dropout with its one-byte mask.
_SOFTMAX_BYTES, _DROPOUT_BYTES = 4, 5
_LOSS_BYTES_PER_LOGIT = 2 + 4 + 4 * 8 + 4 + 2  # To 32 bits and back, with four passes in between.


class Split(NamedTuple):
    """All that a layer's shapes depend on."""

    tp: Int[np.ndarray, " splits"]
    cp: Int[np.ndarray, " splits"]
    ep: Int[np.ndarray, " splits"]
    micro_batch_size: Int[np.ndarray, " splits"]

    def tokens(self, job: Job) -> Values:
        return self.micro_batch_size * job.recipe.seq_length / self.cp

    def by_tp(self, function: Callable[[int], Any]) -> np.ndarray:
        degrees, index = np.unique(self.tp, return_inverse=True)
        return np.array([function(int(degree)) for degree in degrees])[index]


class Sizes(NamedTuple):
    shared_weights: Values
    expert_weights: Values
    head_weights: Values
    # Elements for one token.
    inner_width: Values  # What attention and the MLP make between their first matrix and their last.
    kv_width: Values


class KernelTimes(NamedTuple):
    """Before any `TrainingScale`."""

    linear_forward_s: Values
    linear_backward_s: Values
    attention_forward_s: Values
    attention_backward_s: Values
    head_s: Values  # Forward and backward, as is the loss.
    loss_s: Values = 0.0
    inner_stream_s: Values = 0.0  # Forward: RoPE and the activation function.
    outer_stream_s: Values = 0.0  # Forward: norms, dropout and residuals, which only sequence parallelism splits.
    byte_s: Values = 0.0  # To read or write one more.


def layer_sizes(job: Job, split: Split) -> Sizes:
    model = job.model

    def shared(tp: int) -> tuple[float, float, float]:
        inner = sum(
            matrix.repeats * (matrix.inputs if name.endswith(("o_proj", "down_proj")) else matrix.outputs)
            for name, matrix in shared_matrices(model, tp).items()
        )
        # In training, MLA sends and keeps its keys and values expanded.
        expanded = model.heads // tp * (2 * model.head_dim + model.rope_head_dim)
        kv_width = expanded if model.kv_lora_rank else model.kv_width(tp)
        return shared_weights(model, tp) / model.layers, inner / model.layers, kv_width

    parts = split.by_tp(shared) if job.assumptions.whole_heads else np.array(shared(1)) / split.tp[:, None]
    weights, inner_width, kv_width = parts.T
    routed = expert_weights(model) / model.layers / split.tp
    return Sizes(
        shared_weights=weights + 2 * model.hidden_size,  # With the norms.
        expert_weights=routed * model.experts / split.ep,
        head_weights=model.vocab_size * model.hidden_size / split.tp,
        inner_width=inner_width + routed * model.experts_per_token / model.hidden_size,
        kv_width=kv_width,
    )


def kernel_times(job: Job, split: Split, sizes: Sizes) -> KernelTimes:
    if job.assumptions.flat_efficiency:
        return _flat_times(job, split)
    model, pack, tokens = job.model, job.hardware.pack, split.tokens(job)
    byte_s = 1 / job.hardware.memory_bandwidth_bytes_per_s
    forward_s, backward_s = 0.0, 0.0
    for precision, outputs, inputs, share in _matrices(job, split):
        passes_s = _gemm_passes_s(job, outputs, inputs, precision, tokens)
        forward_s, backward_s = forward_s + share * passes_s[0], backward_s + share * passes_s[1]
    if model.experts:
        shape, routed_tokens = _experts(job, split)
        experts_s = pack.moe_s(shape, routed_tokens) * model.moe_layers / model.layers
        forward_s, backward_s = forward_s + experts_s, backward_s + 2 * experts_s
    vocabulary = np.ceil(model.vocab_size / split.tp)
    # Twice a layer, a norm reads and writes, and the residual reads two tensors and writes one.
    outer_bytes = 2 * model.hidden_size * (5 * BYTES_PER_ELEMENT + job.recipe.dropout)
    return KernelTimes(
        forward_s,
        backward_s,
        *(_flash_s if job.recipe.attention == "flash" else _unfused_s)(job, split),
        head_s=sum(_gemm_passes_s(job, vocabulary, model.hidden_size, "bf16", tokens)),
        loss_s=tokens * vocabulary * _LOSS_BYTES_PER_LOGIT * byte_s,
        inner_stream_s=tokens * sizes.inner_width * BYTES_PER_ELEMENT * byte_s,
        outer_stream_s=tokens * outer_bytes * byte_s,
        byte_s=byte_s,
    )


def pack_notes(job: Job, split: Split) -> list[str]:
    """What the pack borrows or extrapolates for the forward pass of one split."""
    model, tokens = job.model, split.tokens(job).item()
    shapes: list[tuple[Shape, Any]] = [(GemmShape(n, k, kind), tokens) for kind, n, k, _ in _matrices(job, split)]
    if model.experts:
        shapes.append(_experts(job, split))
    if job.recipe.attention == "flash":
        shapes.append((_shard(job, split.tp.item()).attention_shape(), job.recipe.seq_length))
    notes = [note for shape, size in shapes for note in job.hardware.pack.notes(shape, tokens=size)]
    return [note for note in dict.fromkeys(notes) if "decode" not in note]


def _flat_times(job: Job, split: Split) -> KernelTimes:
    assumptions, flops, layers = job.assumptions, forward_flops(job.model, job.recipe), job.model.layers
    flop_s = split.tokens(job) / split.tp / (assumptions.flat_efficiency * job.peak_flops_per_s)
    linear_s = flops.linear * flop_s / layers
    attention_s = flops.attention * flop_s / layers / assumptions.flat_attention_rate
    return KernelTimes(linear_s, 2 * linear_s, attention_s, 2 * attention_s, head_s=3 * flops.head * flop_s)


def _matrices(job: Job, split: Split) -> list[tuple[Precision, Values, Values, float]]:
    """Each one's precision, outputs and inputs, and the share of the layers that have it."""
    model = job.model
    shapes = split.by_tp(lambda tp: [matrix[:2] for matrix in shared_matrices(model, tp).values()])
    return [
        (matrix.precision, shapes[:, index, 0], shapes[:, index, 1], matrix.repeats / model.layers)
        for index, (name, matrix) in enumerate(shared_matrices(model).items())
        if name != "kv_b_proj" or job.recipe.attention != "flash"  # The pack's MLA includes it.
    ]


def _gemm_passes_s(job: Job, outputs: Any, inputs: Any, precision: Precision, tokens: Values) -> tuple[Values, Values]:
    """Forward, and backward: the gradients of the inputs, and of the weights, which sum over the tokens."""
    outputs, inputs, tokens = np.broadcast_arrays(outputs, inputs, tokens)
    n, k, rows = np.stack([outputs, inputs, inputs]), np.stack([inputs, outputs, tokens]), [tokens, tokens, outputs]
    times_s = job.hardware.pack.gemm_s(GemmShape(n, k, precision), np.stack(rows))  # type: ignore[arg-type]
    return times_s[0], times_s[1] + times_s[2]


def _experts(job: Job, split: Split) -> tuple[MoeShape, Values]:
    """The experts on one GPU after the all-to-all, evenly loaded, and the tokens that would load them so."""
    model = job.model
    local: Any = model.experts // split.ep
    choices: Any = np.minimum(model.experts_per_token, local)
    width: Any = model.intermediate_size * (2 + model.gated_mlp) / 3  # The pack's experts have three matrices.
    hidden, width, tp = np.broadcast_arrays(model.hidden_size, width, split.tp)
    shape = MoeShape(hidden, width, local, choices, tp, 1, model.expert_precision, skew=0)  # type: ignore[arg-type]
    return shape, split.tokens(job) * model.experts_per_token / choices


def _shard(job: Job, tp: int) -> Shard:
    return Shard(job.model, Parallelism(tp), KernelCosts(), job.hardware)


def _flash_s(job: Job, split: Split) -> tuple[Values, Values]:
    """Context parallelism pairs early and late parts of a sequence, so that its GPUs share the work evenly."""
    model: ModelShape = job.model
    forward_s = 0.0
    for layers, window in ((model.layers - model.sliding_layers, 0), (model.sliding_layers, model.sliding_window)):
        if layers:
            shapes = split.by_tp(lambda tp, window=window: _shard(job, tp).attention_shape(window))  # type: ignore[misc]
            columns = {name: np.array([getattr(each, name) for each in shapes]) for name in shapes[0].dimensions()}
            shape = dataclasses.replace(shapes[0], **columns)
            whole_s = job.hardware.pack.prefill_s(shape, job.recipe.seq_length, 0, split.micro_batch_size)
            forward_s = forward_s + whole_s / split.cp * layers / model.layers
    return forward_s, _FLASH_BACKWARD * forward_s


def _unfused_s(job: Job, split: Split) -> tuple[Values, Values]:
    """Two batched GEMMs, each priced as one tall one, with a softmax and dropout between them."""
    model, length, pack = job.model, job.recipe.seq_length, job.hardware.pack
    queries = split.micro_batch_size * length * model.heads / split.tp
    scores_s = pack.gemm_s(GemmShape(length, model.head_dim + model.rope_head_dim), queries)
    values_s = pack.gemm_s(GemmShape(model.head_dim, length), queries)
    moved_bytes = queries * length * (_SOFTMAX_BYTES + job.recipe.dropout * _DROPOUT_BYTES)
    stream_s = moved_bytes / job.hardware.memory_bandwidth_bytes_per_s
    # Backward, the softmax also reads its own output.
    reread_s = queries * length * BYTES_PER_ELEMENT / job.hardware.memory_bandwidth_bytes_per_s
    return scores_s + values_s + stream_s, 2 * (scores_s + values_s) + stream_s + reread_s
