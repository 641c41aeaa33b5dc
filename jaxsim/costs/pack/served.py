"""Where a server runs another kernel than the profiles timed, the measured one that is most like it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from jaxsim.costs.pack.correction import Correction
from jaxsim.costs.pack.gemm import GemmShape
from jaxsim.costs.pack.moe import MoeShape
from jaxsim.costs.pack.operators import OPERATORS
from jaxsim.costs.pack.pack import GpuPack
from jaxsim.costs.pack.precision import PRECISIONS
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.shipped import PACK_FAMILIES, load_pack
from jaxsim.costs.pack.work import Times
from jaxsim.specs import BYTES_PER_WEIGHT, Precision


class _StandIn(NamedTuple):
    backend: str  # The server's.
    precision: Precision  # Of the rows to go by,
    gpu: str  # and where they were measured, if not on the pack's own GPU.
    arithmetic: str


# On Blackwell, vLLM prefers FlashInfer for quantised weights, and of the profiles only the NVFP4 rows ran it.
_FLASHINFER = _StandIn("FlashInfer", "nvfp4", "", "fp8")
_ON_FLASHINFER = {("gemm", "fp8"), ("moe", "fp8"), ("moe", "fp8_block"), ("moe", "mxfp4")}
# Elsewhere Marlin unpacks 4-bit experts. Only the L40S's rows name it. The INT4 rows of the other GPUs read their
# weights at a quarter of the memory's bandwidth, and half as fast as the H200's MXFP4 rows.
_MARLIN = {
    **dict.fromkeys(("ampere", "hopper", "blackwell"), _StandIn("Marlin", "mxfp4", "h200", "bf16")),
    **dict.fromkeys(("ada", "blackwell-rtx"), _StandIn("Marlin", "mxfp4", "l40s", "bf16")),
}


def served_s(pack: GpuPack, shape: GemmShape | MoeShape, tokens: ArrayLike) -> Times:
    """`pack.gemm_s` or `pack.moe_s`, for the kernel that `vllm serve` chooses."""
    operator = _operator(shape)

    def time_s(pack: GpuPack) -> Times:
        if (found := _stand_in(pack, shape)) is None:
            return pack.time_s(operator, shape, tokens)
        (stand_in, correction), rates = found, pack.spec.flops_per_s
        work = OPERATORS[operator].work(shape, np.asarray(tokens, float))
        flops_per_s = rates.get(stand_in.arithmetic, rates["bf16"])
        return work.time_s(correction(shape, stand_in.precision), pack.spec.hbm_bytes_per_s, flops_per_s)

    return pack.over_members(operator, shape, time_s)


def served_notes(pack: GpuPack, shape: Shape, **largest_sizes: float) -> list[str]:
    """`pack.notes`, for `served_s`."""
    if not isinstance(shape, GemmShape | MoeShape) or (found := _stand_in(pack, shape)) is None:
        return pack.notes(shape, **largest_sizes)
    (stand_in, correction), subject = found, f"{shape.precision} {OPERATORS[_operator(shape)].title}"
    notes = []
    if (stand_in.precision, correction.gpu) != (shape.precision, pack.spec.name):
        notes.append(
            f"{subject} runs on {stand_in.backend}; it is scaled by roofline from {stand_in.precision} on "
            f"{correction.gpu}, which is the nearest that was timed."
        )
    if outside := correction.outside(stand_in.precision, shape.dimensions() | largest_sizes):
        notes.append(f"{subject} is extrapolated to {' and '.join(outside)}.")
    return notes


def _operator(shape: GemmShape | MoeShape) -> str:
    return "moe" if isinstance(shape, MoeShape) else "gemm"


def _stand_in(pack: GpuPack, shape: GemmShape | MoeShape) -> tuple[_StandIn, Correction] | None:
    operator = _operator(shape)
    own, _ = pack.kernel(operator, shape)
    # Users' own measurements are of the backend that they run.
    if own.gpu not in PACK_FAMILIES or own.measured != load_pack(own.gpu).corrections[operator][0].measured:
        return None
    family, arithmetic = PACK_FAMILIES[own.gpu], PRECISIONS[shape.precision].arithmetic
    is_unpacked = arithmetic == "bf16" or arithmetic not in pack.spec.flops_per_s
    if family == "blackwell" and (operator, shape.precision) in _ON_FLASHINFER and "fp8" in pack.spec.flops_per_s:
        stand_in = _FLASHINFER
    elif operator == "moe" and is_unpacked and BYTES_PER_WEIGHT[shape.precision] < 1:
        stand_in = _MARLIN[family]
    else:
        return None
    return stand_in, load_pack(stand_in.gpu or own.gpu).corrections[operator][0]
