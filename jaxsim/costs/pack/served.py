"""Where a server runs another kernel than the profiles timed, the measured one that is most like it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from jaxsim.costs.pack.correction import Correction
from jaxsim.costs.pack.gemm import GemmShape
from jaxsim.costs.pack.moe import MoeShape
from jaxsim.costs.pack.operators import OPERATORS
from jaxsim.costs.pack.pack import GpuPack
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.shipped import PACK_FAMILIES, load_pack
from jaxsim.costs.pack.work import Times
from jaxsim.specs import Precision


class _StandIn(NamedTuple):
    backend: str  # The server's.
    precision: Precision  # Of the rows to go by,
    gpu: str  # and where they were measured, if not on the pack's own GPU.
    arithmetic: str


# On Blackwell, vLLM prefers FlashInfer for quantised weights, and of the profiles only the NVFP4 rows ran it. The INT4
# rows read their weights at a quarter of the memory's bandwidth, and half as fast as the H200's MXFP4 rows.
_FLASHINFER, _MARLIN = _StandIn("FlashInfer", "nvfp4", "", "fp8"), _StandIn("Marlin", "mxfp4", "h200", "bf16")
_STAND_INS = {
    ("blackwell", "gemm", "fp8"): _FLASHINFER,
    **{("blackwell", "moe", precision): _FLASHINFER for precision in ("fp8", "fp8_block", "mxfp4")},
    **{(family, "moe", "int4"): _MARLIN for family in ("hopper", "blackwell")},
}


def served_s(pack: GpuPack, shape: GemmShape | MoeShape, tokens: ArrayLike) -> Times:
    """`pack.gemm_s` or `pack.moe_s`, for the kernel that `vllm serve` chooses."""
    operator = _operator(shape)
    if (found := _stand_in(pack, shape)) is None:
        return pack.time_s(operator, shape, tokens)
    (stand_in, correction), rates = found, pack.spec.flops_per_s
    work = OPERATORS[operator].work(shape, np.asarray(tokens, float))
    flops_per_s = rates.get(stand_in.arithmetic, rates["bf16"])
    return work.time_s(correction(shape, stand_in.precision), pack.spec.hbm_bytes_per_s, flops_per_s)


def served_notes(pack: GpuPack, shape: Shape, **largest_sizes: float) -> list[str]:
    """`pack.notes`, for `served_s`."""
    if not isinstance(shape, GemmShape | MoeShape) or (found := _stand_in(pack, shape)) is None:
        return pack.notes(shape, **largest_sizes)
    (stand_in, correction), subject = found, f"{shape.precision} {OPERATORS[_operator(shape)].title}"
    notes = [
        f"{subject} runs on {stand_in.backend}, which no profile timed at that precision; it is scaled by roofline "
        f"from {stand_in.precision} on {correction.gpu}."
    ]
    if outside := correction.outside(stand_in.precision, shape.dimensions() | largest_sizes):
        notes.append(f"{subject} is extrapolated to {' and '.join(outside)}.")
    return notes


def _operator(shape: GemmShape | MoeShape) -> str:
    return "moe" if isinstance(shape, MoeShape) else "gemm"


def _stand_in(pack: GpuPack, shape: GemmShape | MoeShape) -> tuple[_StandIn, Correction] | None:
    operator = _operator(shape)
    stand_in = _STAND_INS.get((pack.spec.family, operator, shape.precision))
    own = next((each for each in pack.corrections.get(operator, ()) if shape.precision in each.precisions), None)
    # Users' own measurements are of the backend that they run.
    if stand_in is None or own is None or own.gpu not in PACK_FAMILIES:
        return None
    if own.measured != load_pack(own.gpu).corrections[operator][0].measured:
        return None
    return stand_in, load_pack(stand_in.gpu or own.gpu).corrections[operator][0]
