"""The operators that a pack prices."""

from collections.abc import Callable
from typing import NamedTuple

from jaxsim.costs.pack.attention import AttentionShape, MlaShape, decode_work, prefill_work
from jaxsim.costs.pack.gemm import GemmShape, gemm_work
from jaxsim.costs.pack.moe import MoeShape, moe_work
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Work


class Operator(NamedTuple):
    title: str
    shape: type[Shape]
    sizes: tuple[str, ...]  # The arguments of `work` after the shape.
    work: Callable[..., Work]


_PREFILL_SIZES = ("tokens", "cached", "chunks")
_DECODE_SIZES = ("decodes", "context_sum", "context_max")

OPERATORS = {
    "gemm": Operator("GEMM", GemmShape, ("tokens",), gemm_work),
    "prefill": Operator("prefill attention", AttentionShape, _PREFILL_SIZES, prefill_work),
    "decode": Operator("decode attention", AttentionShape, _DECODE_SIZES, decode_work),
    "mla_prefill": Operator("MLA prefill", MlaShape, _PREFILL_SIZES, prefill_work),
    "mla_decode": Operator("MLA decode", MlaShape, _DECODE_SIZES, decode_work),
    "moe": Operator("MoE", MoeShape, ("tokens",), moe_work),
}
