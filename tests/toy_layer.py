"""A kind of layer that jaxsim does not have, defined outside it: linear attention with a square state for each head."""

from dataclasses import dataclass

from jaxsim.specs import LayerKind
from jaxsim.specs.operators import Gemm, Recurrence


@dataclass(frozen=True)
class LinearAttention(LayerKind):
    heads: int
    head_dim: int

    title = "linear attention"

    @property
    def split_sizes(self):
        return (self.heads,)

    def operators(self, context):
        width = self.heads // context.tp * self.head_dim
        state_size = width * self.head_dim
        return [
            context.norm(),
            Gemm("in_proj", context.matrix("in_proj", 3 * width, context.hidden_size)),
            Recurrence("linear_attention", flops_per_token=4 * state_size, state_bytes=4 * state_size),
            Gemm("out_proj", context.matrix("out_proj", context.hidden_size, width), is_row_parallel=True),
            context.all_reduce(),
        ]
