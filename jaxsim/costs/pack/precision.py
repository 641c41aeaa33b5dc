"""How kernels treat the formats of weights and of the KV cache."""

from typing import NamedTuple

from jaxsim.costs.pack.spec_sheet import Rate, SpecSheet
from jaxsim.specs.precision import BYTES_PER_WEIGHT, Precision


class Kernel(NamedTuple):
    arithmetic: str
    similar: tuple[Precision, ...]  # Whose kernels to go by if its own were not measured, the best first.


PRECISIONS: dict[Precision, Kernel] = {
    "bf16": Kernel("bf16", ()),
    "fp8": Kernel("fp8", ("fp8_block", "bf16")),
    "fp8_block": Kernel("fp8", ("fp8", "bf16")),
    "fp8_w8a16": Kernel("bf16", ("bf16",)),
    "nvfp4": Kernel("fp4", ("fp8", "bf16")),
    "nvfp4_w4a16": Kernel("bf16", ("int4", "mxfp4", "bf16")),
    "mxfp4": Kernel("bf16", ("int4", "bf16")),
    "int4": Kernel("bf16", ("mxfp4", "bf16")),
}


def kernels_for(precision: Precision, spec: SpecSheet) -> tuple[Precision, ...]:
    """The precisions whose measured kernels can stand for `precision` on this GPU, the best first."""
    arithmetic, similar = PRECISIONS[precision]
    if arithmetic in spec.flops_per_s:
        return (precision, *similar)
    # The kernel unpacks the numbers to 16 bits.
    return ("int4", "mxfp4", "bf16") if BYTES_PER_WEIGHT[precision] < 1 else ("bf16",)


def peak_flops_per_s(precision: Precision, spec: SpecSheet) -> Rate:
    return spec.flops_per_s.get(PRECISIONS[precision].arithmetic, spec.flops_per_s["bf16"])
