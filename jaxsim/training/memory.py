"""The peak memory of a GPU in the fullest stage. Activations follow Korthikanti et al. (arXiv 2205.05198)."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.training.job import Job
from jaxsim.training.layer import Sizes
from jaxsim.training.layout import FULL, NONE, Layout
from jaxsim.training.stage import PerLayout, Stage

GRADIENT_BYTES = 4  # They accumulate in 32 bits.
OPTIMIZER_BYTES = 12  # A 32-bit copy of the weight, and Adam's two moments.
_FP8_COPY_BYTES = 2  # A weight is kept in 8 bits both ways round, beside its 16-bit value.
_LOGIT_BYTES = 2 + 4


class Memory(NamedTuple):
    """Bytes."""

    weights: PerLayout
    gradients: PerLayout
    optimizer: PerLayout
    activations: PerLayout


class Weights(NamedTuple):
    """How many one GPU works with, by the group that holds copies of them."""

    shared: PerLayout  # All of DP x CP.
    experts: PerLayout  # One GPU in each of its EP groups.

    def held(self, layout: Layout, from_zero_stage: int) -> PerLayout:
        """The GPU's part of something that ZeRO spreads over the copies from this stage on."""
        spread = (self.shared + self.experts * layout.ep) / (layout.dp * layout.cp)
        return jnp.where(layout.zero_stage >= from_zero_stage, spread, self.shared + self.experts)


def stage_weights(job: Job, layout: Layout, stage: Stage, sizes: Sizes) -> Weights:
    """The first stage has the embedding table and the last has the head, tied or not."""
    tables = jnp.where((layout.pp == 1) & (not job.model.tied_embeddings), 2, 1) * (not job.assumptions.layers_only)
    return Weights(
        stage.layers * sizes.shared_weights + tables * sizes.head_weights, stage.layers * sizes.expert_weights
    )


def peak_memory(job: Job, layout: Layout, stage: Stage, sizes: Sizes, weights: Weights) -> Memory:
    weight_bytes = BYTES_PER_ELEMENT + _FP8_COPY_BYTES * (job.recipe.precision == "fp8")
    layer = sizes.shared_weights + sizes.expert_weights
    # ZeRO holds the running layer whole, and fetches the next one's weights meanwhile.
    return Memory(
        weights=weight_bytes * (weights.held(layout, 3) + 2 * layer * (layout.zero_stage >= 3)),
        gradients=GRADIENT_BYTES * (weights.held(layout, 2) + layer * (layout.zero_stage >= 2)),
        optimizer=OPTIMIZER_BYTES * weights.held(layout, 1),
        activations=stage.tokens * _activation_bytes(job, layout, stage, sizes),
    )


def _activation_bytes(job: Job, layout: Layout, stage: Stage, sizes: Sizes) -> PerLayout:
    """For each token of a micro-batch."""
    model, recipe = job.model, job.recipe
    input_bytes = BYTES_PER_ELEMENT * model.hidden_size / layout.outer_split
    # The inputs of two norms, of attention and of the MLP, two one-byte masks, and a copy for each routed expert.
    outer_bytes = input_bytes * (4 + recipe.dropout + model.experts_per_token * model.moe_layers / model.layers)
    # The softmax's output, and dropout's with its mask.
    score_bytes = (2 + 3 * recipe.dropout) * recipe.seq_length * model.heads / layout.tp * (recipe.attention != "flash")
    whole_bytes = outer_bytes + BYTES_PER_ELEMENT * sizes.inner_width + score_bytes
    saved_bytes = jnp.where(
        layout.recompute == FULL, input_bytes, whole_bytes - score_bytes * (layout.recompute != NONE)
    )

    # 1F1B starts a micro-batch for each stage before the first one's backward pass; interleaving starts a few more.
    extra = jnp.where(layout.interleave > 1, (layout.pp - 1) / (layout.pp * layout.interleave), 0)
    first_bytes = saved_bytes * stage.layers * jnp.minimum(stage.micro_batches, layout.pp) * (1 + extra)
    if job.assumptions.layers_only:
        return first_bytes
    last_layers = stage.layers * (1 + (layout.pp - 1) * (layout.interleave - 1)) / layout.interleave
    last_bytes = saved_bytes * last_layers + _LOGIT_BYTES * model.vocab_size / layout.tp
    return jnp.maximum(first_bytes, last_bytes) + whole_bytes - saved_bytes  # With the layer being recomputed.
