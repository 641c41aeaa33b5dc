"""The link between the GPUs of one HB domain."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def as_float(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=float)


class Link(eqx.Module):
    """Bandwidth is per GPU and one way; latency is per hop."""

    bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=as_float)
    latency_s: Float[Array, ""] = eqx.field(converter=as_float)
