"""Ring collectives over equal links."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs import CollectiveCost


def _as_float(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=float)


class Link(eqx.Module):
    """Bandwidth is per GPU and one way; latency is per hop."""

    bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=_as_float)
    latency_s: Float[Array, ""] = eqx.field(converter=_as_float)

    def all_gather_s(self, tensor_bytes: Float[ArrayLike, "*rows"], gpus: int) -> Float[Array, "*rows"]:
        """Each GPU starts with 1/gpus of the tensor, and passes a part on in each of gpus - 1 hops."""
        hops = gpus - 1
        return CollectiveCost(hops * self.latency_s, hops / gpus / self.bandwidth_bytes_per_s)(tensor_bytes)

    def all_reduce_s(self, tensor_bytes: Float[ArrayLike, "*rows"], gpus: int) -> Float[Array, "*rows"]:
        """A reduce-scatter, which costs what an all-gather does, then an all-gather."""
        return 2 * self.all_gather_s(tensor_bytes, gpus)
