"""The link between the GPUs of one HB domain."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.pack import Collective


def as_float(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=float)


class Link(eqx.Module):
    """Bandwidth is per GPU and one way; latency is per hop."""

    bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=as_float)
    latency_s: Float[Array, ""] = eqx.field(converter=as_float)

    def collective_s(self, collective: Collective, tensor_bytes: Sizes, gpus: int) -> Seconds:
        """A fitted collective, with the hops and the efficiency that were measured, on this link."""
        return collective(tensor_bytes, gpus, self.bandwidth_bytes_per_s, self.latency_s)
