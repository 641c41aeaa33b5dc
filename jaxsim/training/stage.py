"""A pipeline stage's share of the work."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.training.job import Job
from jaxsim.training.layout import Layout

PerLayout = Float[Array, " layouts"]


class Stage(NamedTuple):
    layers: PerLayout  # Of a full stage.
    spare_layers: PerLayout  # How many fewer the last stage has.
    micro_batches: PerLayout  # In an iteration.
    tokens: PerLayout  # Of a micro-batch, on one GPU.


def stage_of(job: Job, layout: Layout, global_batch_size: PerLayout | None = None) -> Stage:
    """A `global_batch_size`, which may be traced, takes the place of the recipe's."""
    sequences = job.recipe.global_batch_size if global_batch_size is None else global_batch_size
    layers = jnp.ceil(job.model.layers / layout.pp)
    return Stage(
        layers=layers,
        spare_layers=jnp.ceil((layers * layout.pp - job.model.layers) / 2),
        micro_batches=sequences / (layout.dp * layout.micro_batch_size),
        tokens=layout.micro_batch_size * job.recipe.seq_length / layout.cp,
    )
