"""Collectives. Profiles of one GPU do not measure them, so `jaxsim.topology` builds these from a link."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class CollectiveCost(eqx.Module):
    """A fixed time plus a time for each byte of the whole tensor."""

    latency_s: Float[Array, ""]
    s_per_byte: Float[Array, ""]

    def __call__(self, tensor_bytes: Float[ArrayLike, "*rows"]) -> Float[Array, "*rows"]:
        return jnp.abs(self.latency_s) + jnp.abs(self.s_per_byte) * tensor_bytes
