"""Multipliers on the families of operators."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxsim.topology.link import as_float


class CostScale(eqx.Module):
    """A multiplier on each family of operators. The derivative with respect to one, at 1, is that family's effect."""

    dense: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
    moe: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
    prefill_attention: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
    decode_attention: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
    head: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
    collective: Float[Array, ""] = eqx.field(default=1.0, converter=as_float)
