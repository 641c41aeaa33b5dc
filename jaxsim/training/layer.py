"""What one GPU holds of an average layer and of the head, and how long its kernels take for one micro-batch.

Packs take shapes on the host, so this is worked out there, once for each distinct split of a layer.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim.specs import BYTES_PER_ELEMENT, Precision
from jaxsim.specs.operators import Attention, Elementwise, Gemm, GemmShape, MoeShape, Recurrence, Shape
from jaxsim.training.flops import expert_weights, forward_flops, shared_weights
from jaxsim.training.job import Job

Values = Float[Any, "*#splits"]

_FLASH_BACKWARD = 2.5  # Five GEMMs against the forward pass's two, as it works out the scores again.
# Each 16-bit score is read and written by the softmax, and again by dropout with its one-byte mask.
_SOFTMAX_BYTES, _DROPOUT_BYTES = 4, 5
_LOSS_BYTES_PER_LOGIT = 2 + 4 + 4 * 8 + 4 + 2  # To 32 bits and back, with four passes in between.


class Split(NamedTuple):
    """The degrees and the micro-batch size, which are all that a layer's shapes depend on."""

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
    """What one GPU has of an average layer, and of the head."""

    shared_weights: Values
    expert_weights: Values
    head_weights: Values
    # Elements for one token.
    inner_width: Values  # What attention and the MLP make between their first matrix and their last.
    kv_width: Values


class KernelTimes(NamedTuple):
    """Seconds for one micro-batch in an average layer and in the head, before any `TrainingScale`."""

    linear_forward_s: Values
    linear_backward_s: Values
    attention_forward_s: Values
    attention_backward_s: Values
    head_s: Values  # Forward and backward, as is the loss.
    loss_s: Values = 0.0
    inner_stream_s: Values = 0.0  # Forward: RoPE and the activation function.
    outer_stream_s: Values = 0.0  # Forward: norms, dropout and residuals, which only sequence parallelism splits.
    byte_s: Values = 0.0  # To read or write one more.


class _Passes(NamedTuple):
    forward: Values
    backward: Values


def layer_sizes(job: Job, split: Split) -> Sizes:
    model = job.model

    def of_whole_model(tp: int) -> tuple[float, float, float]:
        gemms, attentions = model.operators_of(Gemm, tp).items(), model.operators_of(Attention, tp).items()
        inner = sum(count * (gemm.shape.k if gemm.is_row_parallel else gemm.shape.n) for gemm, count in gemms)
        # In training, MLA sends and keeps its keys and values expanded.
        return shared_weights(model, tp), inner, sum(count * each.shape.expanded_size for each, count in attentions)

    if job.assumptions.whole_heads:
        totals = split.by_tp(of_whole_model)
    else:
        totals = np.array(of_whole_model(1)) / split.tp[:, None]
    weights, inner_width, kv_width = totals.T / model.layers
    norm_weights = sum(count * each.weights for each, count in model.operators_of(Elementwise).items())
    routed = expert_weights(model) / model.layers / split.tp
    return Sizes(
        shared_weights=weights + norm_weights / model.layers,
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
    for shape, share in _gemms(job, split):
        passes_s = _gemm_passes_s(job, shape.n, shape.k, shape.precision, tokens)
        forward_s, backward_s = forward_s + share * passes_s.forward, backward_s + share * passes_s.backward
    if model.experts:
        experts_s = pack.moe_s(*_experts(job, split)) * model.moe_layers / model.layers
        forward_s, backward_s = forward_s + experts_s, backward_s + 2 * experts_s
    vocabulary = np.ceil(model.vocab_size / split.tp)
    # In each block, a norm reads and writes, and the residual reads two tensors and writes one.
    outer_bytes = model.blocks_per_layer * model.hidden_size * (5 * BYTES_PER_ELEMENT + job.recipe.dropout)
    return KernelTimes(
        forward_s,
        backward_s,
        *_attention_passes_s(job, split),
        head_s=sum(_gemm_passes_s(job, vocabulary, model.hidden_size, "bf16", tokens)),
        loss_s=tokens * vocabulary * _LOSS_BYTES_PER_LOGIT * byte_s,
        inner_stream_s=tokens * sizes.inner_width * BYTES_PER_ELEMENT * byte_s,
        outer_stream_s=tokens * outer_bytes * byte_s,
        byte_s=byte_s,
    )


def pack_notes(job: Job, split: Split) -> list[str]:
    """What the pack borrows or extrapolates for the forward pass of one split."""
    model, tokens = job.model, split.tokens(job).item()
    shapes: list[tuple[Shape, Any]] = [(shape, tokens) for shape, _ in _gemms(job, split)]
    if model.experts:
        shapes.append(_experts(job, split))
    if job.recipe.attention == "flash" and model.operators_of(Attention):
        shapes.append((model.attention_shape(split.tp.item()), job.recipe.seq_length))
    notes = [note for shape, size in shapes for note in job.hardware.pack.notes(shape, tokens=size)]
    return [note for note in dict.fromkeys(notes) if "decode" not in note]


def _flat_times(job: Job, split: Split) -> KernelTimes:
    assumptions, flops, layers = job.assumptions, forward_flops(job.model, job.recipe), job.model.layers
    flop_s = split.tokens(job) / split.tp / (assumptions.flat_efficiency * job.peak_flops_per_s)
    linear_s = flops.linear * flop_s / layers
    attention_s = flops.attention * flop_s / layers / assumptions.flat_attention_rate
    return KernelTimes(linear_s, 2 * linear_s, attention_s, 2 * attention_s, head_s=3 * flops.head * flop_s)


def _operators(job: Job, split: Split, wanted: type) -> Iterator[tuple[dict[int, Any], float]]:
    """The layers' operators of one class. Each comes by tensor-parallel size, with the share of layers that have it."""
    model, degrees = job.model, np.unique(split.tp).tolist()
    for kind, layers in model.kinds:
        by_degree = [[each for each in kind.operators(model.context(tp)) if isinstance(each, wanted)] for tp in degrees]
        for alike in zip(*by_degree, strict=True):
            yield dict(zip(degrees, alike, strict=True)), len(layers) / model.layers


def _shape_by_split(split: Split, by_degree: dict[int, Any]) -> Any:
    """The operator's shape, with an array for each of its numbers."""
    first = by_degree[split.tp[0]].shape
    columns = split.by_tp(lambda tp: list(by_degree[tp].shape.dimensions().values())).T
    return dataclasses.replace(first, **dict(zip(first.dimensions(), columns, strict=True)))


def _gemms(job: Job, split: Split) -> list[tuple[GemmShape, float]]:
    """Each matrix, with the share of the layers that have it."""
    return [
        (_shape_by_split(split, by_degree), share)
        for by_degree, share in _operators(job, split, Gemm)
        if not (by_degree[split.tp[0]].is_in_attention and job.recipe.attention == "flash")
    ]


def _gemm_passes_s(job: Job, outputs: Any, inputs: Any, precision: Precision, tokens: Values) -> _Passes:
    """The backward pass has two GEMMs: the inputs' gradients, and the weights', which sum over the tokens."""
    outputs, inputs, tokens = np.broadcast_arrays(outputs, inputs, tokens)
    n, k, rows = np.stack([outputs, inputs, inputs]), np.stack([inputs, outputs, tokens]), [tokens, tokens, outputs]
    times_s = job.hardware.pack.gemm_s(GemmShape(n, k, precision), np.stack(rows))  # type: ignore[arg-type]
    return _Passes(times_s[0], times_s[1] + times_s[2])


def _experts(job: Job, split: Split) -> tuple[MoeShape, Values]:
    """The experts on one GPU after the all-to-all, evenly loaded, and the tokens that would load them so."""
    model = job.model
    local: Any = model.experts // split.ep
    choices: Any = np.minimum(model.experts_per_token, local)
    assert model.routed_experts is not None
    width: Any = model.routed_experts.inner_size / 3  # The pack's experts have three matrices.
    hidden, width, tp = np.broadcast_arrays(model.hidden_size, width, split.tp)
    shape = MoeShape(hidden, width, local, choices, tp, 1, model.expert_precision, skew=0)  # type: ignore[arg-type]
    return shape, split.tokens(job) * model.experts_per_token / choices


def _attention_passes_s(job: Job, split: Split) -> _Passes:
    """Attention and any recurrence, in an average layer."""
    passes_s = _flash_s if job.recipe.attention == "flash" else _unfused_s
    forward_s, backward_s = 0.0, 0.0
    for by_degree, share in _operators(job, split, Attention):
        layer_s = passes_s(job, split, _shape_by_split(split, by_degree))
        forward_s, backward_s = forward_s + share * layer_s.forward, backward_s + share * layer_s.backward
    for by_degree, share in _operators(job, split, Recurrence):
        flops = split.tokens(job) * np.array([by_degree[tp].flops_per_token for tp in split.tp])
        time_s = share * flops / job.hardware.flops_per_s["bf16"]
        forward_s, backward_s = forward_s + time_s, backward_s + 2 * time_s
    return _Passes(forward_s, backward_s)


def _flash_s(job: Job, split: Split, shape: Any) -> _Passes:
    """Context parallelism pairs early and late parts of a sequence, so that its GPUs share the work evenly."""
    forward_s = job.hardware.pack.prefill_s(shape, job.recipe.seq_length, 0, split.micro_batch_size) / split.cp
    return _Passes(forward_s, _FLASH_BACKWARD * forward_s)


def _unfused_s(job: Job, split: Split, shape: Any) -> _Passes:
    """Two batched GEMMs, each priced as one tall one, with a softmax and dropout between them."""
    length, pack = job.recipe.seq_length, job.hardware.pack
    queries = split.micro_batch_size * length * shape.heads
    scores_s = pack.gemm_s(GemmShape(length, shape.query_size), queries)
    values_s = pack.gemm_s(GemmShape(shape.value_size, length), queries)
    moved_bytes = queries * length * (_SOFTMAX_BYTES + job.recipe.dropout * _DROPOUT_BYTES)
    stream_s = moved_bytes / job.hardware.memory_bandwidth_bytes_per_s
    # Backward, the softmax also reads its own output.
    reread_s = queries * length * BYTES_PER_ELEMENT / job.hardware.memory_bandwidth_bytes_per_s
    return _Passes(scores_s + values_s + stream_s, 2 * (scores_s + values_s) + stream_s + reread_s)
