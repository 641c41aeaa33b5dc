"""A mixture-of-experts layer, with its gate."""

import equinox as eqx
import numpy as np

from jaxsim.costs.monotone import Basis, Knots, MonotoneCost, Sizes, join, knots_field, ramps
from jaxsim.specs import ModelShape

# Tokens per expert at which arithmetic may overtake reading the weights; the fit blends them.
_RIDGES = (32, 64, 128, 256, 512)


class MoeCost(MonotoneCost):
    """A roofline over assignments (tokens times experts per token) and experts activated."""

    expert_knots: Knots = knots_field()
    # A GPU that holds 1/n of each measured expert reads and multiplies as much as 1/n of the experts and tokens.
    shards: int = eqx.field(static=True, default=1)

    def __check_init__(self) -> None:
        if not self.shards >= 1:
            raise ValueError("shards must be at least 1")

    def basis(self, *sizes: Sizes) -> Basis:
        assignments, experts = (np.asarray(size) / self.shards for size in sizes)
        rooflines = np.maximum(experts[..., None], assignments[..., None] / np.array(_RIDGES))
        return join(ramps(experts, self.expert_knots, open_ended=True), assignments[..., None], rooflines)


def expected_active_experts(model: ModelShape, tokens: Sizes) -> Sizes:
    """Experts that at least one token visits, if each token chooses uniformly and independently."""
    return model.experts * (1 - (1 - model.experts_per_token / model.experts) ** tokens)
