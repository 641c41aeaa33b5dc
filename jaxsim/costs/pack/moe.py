"""The routed experts of a mixture-of-experts layer, without the router's GEMM, shared experts or communication."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsim.costs.monotone import Basis, Sizes
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Work, stretches, terms
from jaxsim.specs.precision import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, Precision

_POPULARITIES = (4, 1, 1 / 4, 1 / 16, 1 / 64)  # Of an expert, against the average. The fit mixes them.
_LOAD_KNOTS = (0, 4, 16, 64, 256, 1024)  # Tokens an expert.
_TOKEN_KNOTS = (1, 4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class MoeShape(Shape):
    """The whole layer, and how it is split: each expert over `tp` GPUs, and the experts over `ep` groups.

    `skew` is the exponent of a power law in the experts' loads. Profiles have 0, which is perfectly balanced,
    1.01 and 1.2.
    """

    hidden_size: int
    intermediate_size: int
    experts: int
    experts_per_token: int
    tp: int = 1
    ep: int = 1
    precision: Precision = "bf16"
    skew: float = 1.01

    may_be_zero = ("skew",)

    @property
    def kernel_precision(self) -> Precision:
        return self.precision

    def features(self) -> Basis:
        width, local_experts = np.divide(self.intermediate_size, self.tp), np.divide(self.experts, self.ep)
        # With the hidden size too, a dozen measured models can be told apart, and new ones are predicted worse.
        sizes = width, local_experts, self.experts_per_token, self.ep
        return terms(*(np.log2(size) for size in sizes), self.skew)

    def expert_weights(self) -> Any:
        """Of one expert's three matrices, on one GPU."""
        return 3.0 * self.hidden_size * self.intermediate_size / self.tp


def moe_work(shape: MoeShape, tokens: Sizes) -> Work:
    """The busiest GPU's share of `tokens`, which are those of all `ep` groups together."""
    local_experts = np.divide(shape.experts, shape.ep)
    choices = tokens * shape.experts_per_token
    load = choices / shape.experts
    expert_bytes = shape.expert_weights() * BYTES_PER_WEIGHT[shape.precision]
    token_flops = 2 * shape.expert_weights()
    fewest_active = np.minimum(tokens, 1) * np.maximum(shape.experts_per_token / shape.ep, 1)
    active = [
        fewest_active,
        *(local_experts * np.minimum(share * load, 1) for share in (1, np.sqrt(shape.ep), shape.ep)),
        *(local_experts * -np.expm1(-popularity * load) for popularity in _POPULARITIES),
    ]
    assignments = [local_experts * part for part in stretches(load, _LOAD_KNOTS)]
    return Work(
        launch_s=terms(2e-5, *(1e-6 * np.clip(tokens / knot - 1, 0, 3) for knot in _TOKEN_KNOTS)),
        serial_s=terms(2e-9 * (shape.hidden_size + shape.intermediate_size / shape.tp)),  # One tile of each GEMM.
        bytes=terms(
            expert_bytes * fewest_active,
            *(0.15 * expert_bytes * each for each in active),
            # Every choice is zeroed and summed, even one for an expert on another GPU.
            *(part * shape.hidden_size * BYTES_PER_ELEMENT for part in stretches(choices, (0, 2**11, 2**14))),
            choices / shape.ep * (shape.hidden_size + 3 * shape.intermediate_size / shape.tp) * BYTES_PER_ELEMENT,
        ),
        flops=terms(
            token_flops * choices / shape.ep,
            *(0.7 * token_flops * each for each in assignments),
            *(4 * token_flops * each for each in active),  # Each active expert fills a tile.
            *(0.05 * token_flops * part for part in stretches(tokens, _TOKEN_KNOTS[::2])),  # The most popular expert.
        ),
    )
