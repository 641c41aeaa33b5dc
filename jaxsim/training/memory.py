"""The peak memory of a GPU in the fullest stage. Activations follow Korthikanti et al. (arXiv 2205.05198)."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.training.flops import heads_per_layer
from jaxsim.training.job import TracedJob
from jaxsim.training.layer import Sizes
from jaxsim.training.layout import FULL, NONE, SHARDS_GRADIENTS, SHARDS_OPTIMIZER, SHARDS_WEIGHTS, Layout, PerLayout
from jaxsim.training.stage import Stage

GRADIENT_BYTES = 4  # They accumulate in 32 bits.
OPTIMIZER_BYTES = 12  # A 32-bit copy of the weight, and Adam's two moments.
_FP8_COPY_BYTES = 2  # A weight is kept in 8 bits both ways round, beside its 16-bit value.
_LOGIT_BYTES = 2 + 4  # In 16 bits, and again in 32 for the loss.
_SOFTMAX_BYTES, _DROPOUT_BYTES = 2, 2 + 1  # For each score: the softmax's output, and dropout's with its mask.
_SAVED_INPUTS = 2  # In each block: the norm's, and that of its first matrix.


class Memory(NamedTuple):
    """One GPU's peak memory by its use, in bytes.

    Attributes:
        weights: The 16-bit weights, and their FP8 copies.
        gradients: The 32-bit gradients.
        optimizer: The 32-bit weights and Adam's moments.
        activations: What is saved for the backward pass, with the logits.
    """

    weights: PerLayout
    gradients: PerLayout
    optimizer: PerLayout
    activations: PerLayout


def peak_memory(job: TracedJob, layout: Layout, stage: Stage, sizes: Sizes) -> Memory:
    weight_bytes = BYTES_PER_ELEMENT + (_FP8_COPY_BYTES if job.recipe.precision == "fp8" else 0)
    layer_weights = sizes.shared_weights + sizes.expert_weights
    # ZeRO holds the running layer whole, and fetches the next one's weights meanwhile.
    gathered = 2 * layer_weights * (layout.zero_stage >= SHARDS_WEIGHTS)
    unreduced = layer_weights * (layout.zero_stage >= SHARDS_GRADIENTS)
    return Memory(
        weights=weight_bytes * (stage.held_weights(layout, SHARDS_WEIGHTS) + gathered),
        gradients=GRADIENT_BYTES * (stage.held_weights(layout, SHARDS_GRADIENTS) + unreduced),
        optimizer=OPTIMIZER_BYTES * stage.held_weights(layout, SHARDS_OPTIMIZER),
        activations=stage.tokens * _activation_bytes_per_token(job, layout, stage, sizes),
    )


def _activation_bytes_per_token(job: TracedJob, layout: Layout, stage: Stage, sizes: Sizes) -> PerLayout:
    model, recipe = job.model, job.recipe
    input_bytes = BYTES_PER_ELEMENT * model.hidden_size / layout.sequence_parallel_size
    # Dropout's one-byte mask is half as large as an input, and each routed expert gets a copy.
    inputs = model.blocks_per_layer * (_SAVED_INPUTS + recipe.dropout / 2)
    inputs += model.experts_per_token * model.moe_layers / model.layers
    score_bytes = 0.0
    if recipe.attention != "flash":
        score_bytes = (
            (_SOFTMAX_BYTES + _DROPOUT_BYTES * recipe.dropout) * recipe.seq_length * heads_per_layer(model) / layout.tp
        )
    layer_bytes = input_bytes * inputs + BYTES_PER_ELEMENT * sizes.inner_width + score_bytes
    saved_bytes = jnp.where(
        layout.recompute == FULL, input_bytes, layer_bytes - score_bytes * (layout.recompute != NONE)
    )

    # 1F1B starts a micro-batch for each stage before the first one's backward pass; interleaving starts a few more.
    extra = jnp.where(layout.interleave > 1, (layout.pp - 1) / (layout.pp * layout.interleave), 0)
    first_stage_bytes = saved_bytes * stage.layers * jnp.minimum(stage.micro_batches, layout.pp) * (1 + extra)
    if job.assumptions.layers_only:
        return first_stage_bytes
    last_stage_layers = stage.layers * (1 + (layout.pp - 1) * (layout.interleave - 1)) / layout.interleave
    last_stage_bytes = saved_bytes * last_stage_layers + _LOGIT_BYTES * model.vocab_size / layout.tp
    # The layer that is being recomputed is whole.
    return jnp.maximum(first_stage_bytes, last_stage_bytes) + layer_bytes - saved_bytes
