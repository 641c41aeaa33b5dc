"""The link between the GPUs of one HB domain."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxsim.costs.numbers import as_float as as_float
from jaxsim.module import Module


class Link(Module):
    """Bandwidth is per GPU and one way; latency is per hop."""

    bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=as_float)
    latency_s: Float[Array, ""] = eqx.field(converter=as_float)
