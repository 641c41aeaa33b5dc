"""The formats of weights and of the KV cache, as kernels see them."""

from typing import NamedTuple

from jaxsim.costs.pack.spec_sheet import Rate, SpecSheet


class Precision(NamedTuple):
    bytes_per_element: float  # With its share of the block's scale.
    arithmetic: str
    similar: tuple[str, ...]  # Whose kernels to go by if its own were not measured, the best first.


PRECISIONS = {
    "bf16": Precision(2, "bf16", ()),
    "fp8": Precision(1, "fp8", ("fp8_block", "bf16")),
    "fp8_block": Precision(1, "fp8", ("fp8", "bf16")),
    "nvfp4": Precision(1 / 2 + 1 / 16, "fp4", ("fp8", "bf16")),
    "mxfp4": Precision(1 / 2 + 1 / 32, "bf16", ("int4", "bf16")),
    "int4": Precision(1 / 2 + 2 / 128, "bf16", ("mxfp4", "bf16")),
}


def kernels_for(precision: str, spec: SpecSheet) -> tuple[str, ...]:
    """The precisions whose measured kernels can stand for `precision` on this GPU, the best first."""
    size, arithmetic, similar = PRECISIONS[precision]
    if arithmetic in spec.flops_per_s:
        return (precision, *similar)
    return ("int4", "mxfp4", "bf16") if size < 1 else ("bf16",)  # The kernel unpacks the numbers to 16 bits.


def peak_flops_per_s(precision: str, spec: SpecSheet) -> Rate:
    return spec.flops_per_s.get(PRECISIONS[precision].arithmetic, spec.flops_per_s["bf16"])
