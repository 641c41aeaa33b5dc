"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

from dataclasses import dataclass

from jaxsim.specs.layers.base import LayerContext, LayerKind
from jaxsim.specs.operators import Attention, Gemm, MlaShape, Operator


@dataclass(frozen=True)
class LatentAttention(LayerKind):
    """Attention that caches one low-rank vector for each token, and expands it into keys and values.

    Attributes:
        heads: Query heads.
        head_dim: Elements in a value, and in a query or key without its rotary part.
        rope_head_dim: Elements in that rotary part.
        kv_lora_rank: Elements in the cached vector, without the rotary part.
        q_lora_rank: The rank of the queries' projection, or 0 if that is one full matrix.
    """

    heads: int
    head_dim: int
    rope_head_dim: int
    kv_lora_rank: int
    q_lora_rank: int = 0

    title = "latent attention"

    def operators(self, context: LayerContext) -> list[Operator]:
        hidden, heads = context.hidden_size, self.heads // context.tp
        shape = MlaShape(
            heads,
            context.kv_precision,
            weight_precision=context.precision_of("kv_b_proj"),
            latent_size=self.kv_lora_rank,
            rope_size=self.rope_head_dim,
            nope_size=self.head_dim,
            value_size=self.head_dim,
        )
        width = heads * self.head_dim
        return [
            context.norm(),
            Gemm("qkv_a_proj", context.matrix("qkv_a_proj", self.q_lora_rank + shape.cached_size, hidden)),
            Gemm("q_b_proj", context.matrix("q_b_proj", heads * shape.query_size, self.q_lora_rank or hidden)),
            Gemm("kv_b_proj", context.matrix("kv_b_proj", 2 * width, self.kv_lora_rank), is_in_attention=True),
            Attention(shape),
            Gemm("o_proj", context.matrix("o_proj", hidden, width), is_row_parallel=True),
            context.all_reduce(),
        ]

    @property
    def split_sizes(self) -> tuple[int, ...]:
        return (self.heads,)

    def checkpoint_modules(self) -> dict[str, list[str]]:
        if self.q_lora_rank:
            modules = {"qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"], "q_b_proj": ["q_b_proj"]}
        else:
            modules = {"qkv_a_proj": ["kv_a_proj_with_mqa"], "q_b_proj": ["q_proj"]}
        modules |= {"kv_b_proj": ["kv_b_proj"], "o_proj": ["o_proj"]}
        return {matrix: [f"self_attn.{name}" for name in names] for matrix, names in modules.items()}
