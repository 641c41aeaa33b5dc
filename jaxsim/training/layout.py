"""How a job is spread over its GPUs, and which of them share an HB domain."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

RECOMPUTE = ("none", "selective", "full")
NONE, SELECTIVE, FULL = range(3)
ZERO_STAGES = (0, 1, 2, 3)
# Megatron-LM's order of ranks, the nearest first.
AXES = ("tp", "cp", "dp", "pp")
# These change which transfers happen, but not how long each takes.
VARIANTS = ("sequence_parallel", "zero_stage", "recompute")

Column = Int[Any, "*#layouts"]


class Layout(NamedTuple):
    """One layout, or an array of them. `tp * cp * dp * pp` is the number of GPUs, and EP groups lie within DP's."""

    tp: Column = 1
    cp: Column = 1
    dp: Column = 1
    pp: Column = 1
    ep: Column = 1
    interleave: Column = 1  # Chunks of layers on each stage.
    micro_batch_size: Column = 1
    zero_stage: Column = 0
    recompute: Column = NONE  # An index into `RECOMPUTE`.
    sequence_parallel: Column = 0
    # The members of each group that have first claim on an HB domain. Any room left is filled in the order of `AXES`.
    tp_hb: Column = 1
    cp_hb: Column = 1
    dp_hb: Column = 1
    pp_hb: Column = 1

    def take(self, index: Any) -> "Layout":
        """Some of an array of layouts."""
        return Layout(*(column[index] for column in np.broadcast_arrays(*self)))

    @property
    def layer_passes(self) -> Column:
        """Through a layer for each micro-batch, forward or backward."""
        return 2 + (self.recompute == FULL)

    @property
    def kv_passes(self) -> Column:
        """Round the CP group. Keys and values go with each pass through attention, and their gradients once."""
        return 3 + (self.recompute != NONE)

    @property
    def can_overlap_ep(self) -> Column:
        """Megatron-LM pairs two micro-batches' passes only without full recomputation and, in a pipeline, only if that
        is interleaved and its weights and gradients are not sharded.
        """
        return (self.recompute != FULL) & ((self.pp == 1) | ((self.interleave > 1) & (self.zero_stage < 2)))

    @property
    def outer_split(self) -> Column:
        """The GPUs that share the tensors between TP's collectives."""
        return jnp.where(self.sequence_parallel, self.tp, 1)


def in_domain(layout: Layout, hb_domain_size: Float[Array, ""]) -> dict[str, Float[Array, " layouts"]]:
    """How many members of each group share a domain: whole numbers if they fill it evenly, and continuous between.

    Where a group just fills the domain, the derivative is that of enlarging it.
    """
    members = dict.fromkeys(AXES, jnp.ones(()))
    room = hb_domain_size
    for suffix in ("_hb", ""):
        for axis in AXES:
            wanted = getattr(layout, axis + suffix) / members[axis]
            growth = at_most(room, wanted)
            members[axis], room = members[axis] * growth, room / growth
    return members


def at_most(value: Any, limit: Any) -> Array:
    """A minimum whose derivative at a tie is that of raising `value`."""
    return jnp.where(value < limit, value, limit)
