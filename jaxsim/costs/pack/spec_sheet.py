"""The numbers of a GPU that a pack's times follow."""

import equinox as eqx
from jaxtyping import ArrayLike, Float

from jaxsim.module import Module

Rate = Float[ArrayLike, ""]


class SpecSheet(Module):
    """Any of the numbers may be traced. The link is per GPU and one way, and its latency per hop."""

    name: str = eqx.field(static=True)
    flops_per_s: dict[str, Rate]  # Dense. Always "bf16", and "fp8" and "fp4" if the GPU multiplies in them.
    hbm_bytes_per_s: Rate
    link_bytes_per_s: Rate
    link_latency_s: Rate
    family: str = eqx.field(static=True, default="")  # GPUs of one family, such as "hopper", run the same kernels.
