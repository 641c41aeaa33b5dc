"""Where the GPUs of one collective sit."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.topology.link import as_float

Values = Float[Array, "*#designs"]


class Group(Module):
    """`per_domain` GPUs in each of `domains` HB domains. The numbers broadcast, may be traced and need not be whole.

    All GPUs of the cluster are taken to be in such groups, and busy at once.
    """

    per_domain: Values = eqx.field(converter=as_float)  # At least 1. The mean, if the domains differ.
    domains: Values = eqx.field(converter=as_float, default=1.0)
    domain_stride: Values = eqx.field(converter=as_float, default=1.0)  # From one of its domains to the next.
    cross_rail: Values = eqx.field(converter=as_float, default=0.0)  # The share without a peer on their rail in each.
    evenness: Values = eqx.field(converter=as_float, default=1.0)  # The fewest in a domain, over the mean.

    @property
    def size(self) -> Values:
        return self.per_domain * self.domains


def strided_group(size: ArrayLike, stride: ArrayLike, hb_domain_size: ArrayLike) -> Group:
    """Every `stride`-th GPU, as Megatron and vLLM number ranks.

    It is exact when groups tile the domains, and continuous between. `placed_group` takes any other.
    """
    size, stride, hb_domain_size = as_float(size), as_float(stride), as_float(hb_domain_size)
    per_domain = jnp.clip(hb_domain_size / stride, 1, size)
    return Group(per_domain, size / per_domain, jnp.maximum(stride / hb_domain_size, 1))


def placed_group(gpus: Sequence[int], hb_domain_size: int) -> Group:
    """Any GPUs, by number: GPU `i` is on rail `i % hb_domain_size` of domain `i // hb_domain_size`."""
    if not len(gpus) or len(set(gpus)) < len(gpus) or min(gpus) < 0 or hb_domain_size < 1:
        raise InputError("A group needs distinct GPU numbers from 0 up, and an hb_domain_size of at least 1.")
    domain, rail = np.divmod(gpus, hb_domain_size)
    domains, members = np.unique(domain, return_counts=True)
    shared_rails = np.sum(np.bincount(rail) == len(domains))
    stride = np.diff(domains).mean() if len(domains) > 1 else 1
    cross_rail, evenness = 1 - shared_rails / members.min(), members.min() / members.mean()
    return Group(*map(as_float, (members.mean(), len(domains), stride, cross_rail, evenness)))
