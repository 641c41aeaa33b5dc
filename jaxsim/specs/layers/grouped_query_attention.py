"""Multi-head and grouped-query attention, over the whole context or a sliding window."""

from dataclasses import dataclass
from typing import Any

from jaxsim.errors import InputError
from jaxsim.specs.layers.base import LayerContext, LayerKind
from jaxsim.specs.operators import Attention, AttentionShape, Elementwise, Gemm, Operator, TpCollective
from jaxsim.specs.precision import BYTES_PER_ELEMENT

# A norm whose sums cross GPUs cannot be one kernel. Queries and keys are each cast, squared and averaged, and scaled;
# one more kernel joins the two averages.
_SPLIT_NORM_LAUNCHES = 7
_NORM_SUM_BYTES = 2 * 4  # A 32-bit sum each for a token's queries and keys.


@dataclass(frozen=True)
class GroupedQueryAttention(LayerKind):
    """Attention in which several query heads may share a key and value head.

    Attributes:
        heads: Query heads.
        kv_heads: Key and value heads. Tensor parallelism divides them, or else repeats them.
        head_dim: Elements in one head.
        window: The tokens of a sliding window, or 0 for the whole context.
        qk_norm: Whether queries and keys are normalised.
        qk_norm_across_heads: Whether that norm spans all heads, so that its sums cross GPUs.
        has_sinks: Whether each head has a learned attention sink.
    """

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    has_sinks: bool = False

    title = "attention"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly.")

    def operators(self, context: LayerContext) -> list[Operator]:
        heads, kv_heads = self.heads // context.tp, max(1, self.kv_heads // context.tp)
        shape = AttentionShape(heads, kv_heads, self.head_dim, context.kv_precision, self.window)
        query_width = heads * self.head_dim
        rotated_bytes = 2 * (heads + kv_heads) * self.head_dim * BYTES_PER_ELEMENT  # Read and written.
        operators: list[Operator] = [
            context.norm(),
            Gemm("qkv_proj", context.matrix("qkv_proj", query_width + shape.cached_size, context.hidden_size)),
            Elementwise("rotary_emb", rotated_bytes),
            Attention(shape, self.has_sinks),
            Gemm("o_proj", context.matrix("o_proj", context.hidden_size, query_width), is_row_parallel=True),
            context.all_reduce(),
        ]
        if self.qk_norm_across_heads and context.tp > 1:
            operators.append(Elementwise("qk_norm", rotated_bytes, launches=_SPLIT_NORM_LAUNCHES))
            operators.append(TpCollective("qk_norm_all_reduce", "all_reduce", _NORM_SUM_BYTES))
        elif self.qk_norm:
            operators.append(Elementwise("qk_norm", rotated_bytes, launches=2))
        return operators

    @property
    def split_sizes(self) -> tuple[int, ...]:
        return (self.heads,)

    def splits_over(self, tp: int) -> bool:
        return super().splits_over(tp) and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def checkpoint_modules(self) -> dict[str, list[str]]:
        return {"qkv_proj": [f"self_attn.{part}_proj" for part in "qkv"], "o_proj": ["self_attn.o_proj"]}

    def kernel_fields(self) -> dict[str, Any]:
        """Without `qk_norm`, whose kernels are too small to tell apart in a profile of the whole layer."""
        return {name: value for name, value in vars(self).items() if name != "qk_norm"}
