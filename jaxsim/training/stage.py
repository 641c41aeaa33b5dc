"""A pipeline stage's share of the work: its layers, micro-batches, weights and messages."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT, Model
from jaxsim.training.job import TracedJob
from jaxsim.training.layer import Sizes
from jaxsim.training.layout import Layout, PerLayout


class Stage(NamedTuple):
    """What one GPU of a full stage works with."""

    layers: PerLayout
    missing_layers: PerLayout  # How many fewer the last stage has.
    micro_batches: PerLayout  # In an iteration.
    tokens: PerLayout  # Of a micro-batch.
    shared_weights: PerLayout  # All of DP x CP hold copies of these,
    expert_weights: PerLayout  # and one GPU in each of its EP groups of these.

    @property
    def weights(self) -> PerLayout:
        return self.shared_weights + self.expert_weights

    def held_weights(self, layout: Layout, sharded_from: int) -> PerLayout:
        """The weights for which the GPU keeps something that ZeRO shards from the stage `sharded_from` on."""
        shard = (self.shared_weights + self.expert_weights * layout.ep) / (layout.dp * layout.cp)
        return jnp.where(layout.zero_stage >= sharded_from, shard, self.weights)


def stage_of(job: TracedJob, layout: Layout, sizes: Sizes) -> Stage:
    """Share the layers and the batch out. The first stage has the embedding table, and the last has the head."""
    layers = jnp.ceil(job.model.layers / layout.pp)
    shared_weights = layers * sizes.shared_weights
    if not job.assumptions.layers_only:
        tables = 1 if job.model.tied_embeddings else jnp.where(layout.pp == 1, 2, 1)
        shared_weights += tables * sizes.head_weights
    return Stage(
        layers=layers,
        missing_layers=jnp.ceil((layers * layout.pp - job.model.layers) / 2),
        micro_batches=job.global_batch_size / (layout.dp * layout.micro_batch_size),
        tokens=layout.micro_batch_size * job.recipe.seq_length / layout.cp,
        shared_weights=shared_weights,
        expert_weights=layers * sizes.expert_weights,
    )


class MessageBytes(NamedTuple):
    """The size of one collective or send of a micro-batch, by the group that makes it."""

    tp: PerLayout
    cp: PerLayout
    ep: PerLayout
    pp: PerLayout


def message_bytes(model: Model, layout: Layout, stage: Stage, sizes: Sizes) -> MessageBytes:
    activation_bytes = stage.tokens * model.hidden_size * BYTES_PER_ELEMENT
    shard_bytes = activation_bytes / layout.tp
    return MessageBytes(
        tp=activation_bytes,
        cp=stage.tokens * layout.cp * sizes.kv_width * BYTES_PER_ELEMENT,
        ep=shard_bytes * model.experts_per_token,
        pp=shard_bytes,
    )


def tp_tensors(model: Model, layout: Layout) -> PerLayout:
    """The tensors that TP reduces in a pass through an average layer.

    Each block has one, and experts have one for each copy of the tokens that came by all-to-all.
    """
    return model.blocks_per_layer + (layout.ep > 1) * (model.experts_per_token - 1) * model.moe_layers / model.layers


def all_to_alls(model: Model) -> float:
    """The all-to-alls in a pass through an average layer: to the experts, and back."""
    return 2 * model.moe_layers / model.layers
