"""The operators that a pack prices."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxsim.costs.monotone import Basis
from jaxsim.costs.pack.attention import attention_features, decode_work, mla_features, prefill_work
from jaxsim.costs.pack.gemm import gemm_features, gemm_work
from jaxsim.costs.pack.moe import moe_features, moe_work
from jaxsim.costs.pack.work import Work
from jaxsim.specs.operators import AttentionShape, GemmShape, MlaShape, MoeShape, Shape


class PackOperator(NamedTuple):
    title: str
    shape: type[Shape]
    sizes: tuple[str, ...]  # The arguments of `work` after the shape.
    work: Callable[..., Work]


_PREFILL_SIZES = ("tokens", "cached", "chunks")
_DECODE_SIZES = ("decodes", "context_sum", "context_max")
OPERATORS = {
    "gemm": PackOperator("GEMM", GemmShape, ("tokens",), gemm_work),
    "prefill": PackOperator("prefill attention", AttentionShape, _PREFILL_SIZES, prefill_work),
    "decode": PackOperator("decode attention", AttentionShape, _DECODE_SIZES, decode_work),
    "mla_prefill": PackOperator("MLA prefill", MlaShape, _PREFILL_SIZES, prefill_work),
    "mla_decode": PackOperator("MLA decode", MlaShape, _DECODE_SIZES, decode_work),
    "moe": PackOperator("MoE", MoeShape, ("tokens",), moe_work),
}
_FEATURES: dict[type[Shape], Callable[[Any], Basis]] = {
    GemmShape: gemm_features,
    AttentionShape: attention_features,
    MlaShape: mla_features,
    MoeShape: moe_features,
}


def features(shape: Shape) -> Basis:
    """The numbers of a shape that a learned correction may depend on."""
    return _FEATURES[type(shape)](shape)
