"""Where the GPUs of one collective sit, and placing parallel groups on HB domains."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.arrays import as_float, same_rank
from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.topology import clos
from jaxsim.topology.clos import Values


class Group(Module):
    """The GPUs of one collective: `per_domain` in each of `domains` HB domains.

    The numbers broadcast, may be traced and need not be whole. All GPUs of the cluster are taken to be in such groups,
    and busy at once.

    Attributes:
        per_domain: Its GPUs in a domain, at least 1. The mean, if the domains differ.
        domains: The HB domains that it spans. The default is 1.
        domain_stride: The step from one of its domains to the next. The default, 1, is neighbours.
        cross_rail: The share of its GPUs that lack a peer on their own rail in some domain. The default is 0.
        evenness: The fewest of its GPUs in a domain, over the mean. The default is 1.
    """

    per_domain: Values = eqx.field(converter=as_float)
    domains: Values = eqx.field(converter=as_float, default=1.0)
    domain_stride: Values = eqx.field(converter=as_float, default=1.0)
    cross_rail: Values = eqx.field(converter=as_float, default=0.0)
    evenness: Values = eqx.field(converter=as_float, default=1.0)

    @property
    def size(self) -> Values:
        """The number of its GPUs."""
        return self.per_domain * self.domains


def strided_group(size: ArrayLike, stride: ArrayLike, hb_domain_size: ArrayLike) -> Group:
    """Place a group of every `stride`-th GPU, as Megatron and vLLM number ranks.

    Args:
        size: The GPUs in the group.
        stride: The step from one member's GPU number to the next.
        hb_domain_size: The GPUs in an HB domain.

    Returns:
        The group. It is exact when such groups tile the domains, and continuous between. For any other, use
        `placed_group`.
    """
    size, stride, hb_domain_size = as_float(size), as_float(stride), as_float(hb_domain_size)
    per_domain = jnp.clip(hb_domain_size / stride, 1, size)
    return Group(per_domain, size / per_domain, jnp.maximum(stride / hb_domain_size, 1))


def placed_group(gpus: Sequence[int] | Int[np.ndarray, " gpus"], hb_domain_size: int) -> Group:
    """Describe a group of any GPUs, on the host.

    Args:
        gpus: Their distinct numbers. GPU `i` is on rail `i % hb_domain_size` of domain `i // hb_domain_size`.
        hb_domain_size: The GPUs in an HB domain.

    Returns:
        The group.
    """
    if not len(gpus) or len(set(gpus)) < len(gpus) or min(gpus) < 0 or hb_domain_size < 1:
        raise InputError("A group needs distinct GPU numbers from 0 up, and an hb_domain_size of at least 1.")
    domain, rail = np.divmod(gpus, hb_domain_size)
    domains, members = np.unique(domain, return_counts=True)
    shared_rails = np.sum(np.bincount(rail) == len(domains))
    stride = np.diff(domains).mean() if len(domains) > 1 else 1
    return Group(
        per_domain=members.mean(),
        domains=len(domains),
        domain_stride=stride,
        cross_rail=1 - shared_rails / members.min(),
        evenness=members.min() / members.mean(),
    )


def nested_groups(degrees: Sequence[ArrayLike], hb_domain_size: ArrayLike) -> list[Group]:
    """Place nested parallel groups on HB domains, which need not be filled.

    What fits in a domain is never split, and the rest is spread evenly over the fewest domains.

    Args:
        degrees: The parallel degrees, innermost first, such as (TP, DP, PP).
        hb_domain_size: The GPUs in an HB domain. Between two whole sizes, each group lies between its two placements.

    Returns:
        The group of each degree. Placements change in steps, so derivatives follow the trend through those: they are as
        if a group could take a fraction of a domain.
    """
    room, stride, groups = as_float(hb_domain_size), as_float(1), []
    size_below, share = jnp.divmod(lax.stop_gradient(room), 1)
    whole_rooms = jnp.stack([size_below, size_below + 1], axis=-1)
    for degree in map(as_float, degrees):
        fixed_degree, whole_rooms = same_rank(lax.stop_gradient(degree)[..., None], whole_rooms)
        built = jnp.ceil(fixed_degree / jnp.maximum(clos.rounded_down(whole_rooms), 1))
        evenness = _between(jnp.floor(fixed_degree / built) / (fixed_degree / built), share)
        trend = jnp.where(degree > 1, degree / jnp.clip(room, 1, degree), 1)
        domains = clos.with_slope_of(trend, _between(built, share))
        groups.append(Group(degree / domains, domains, domain_stride=stride, evenness=evenness))
        room, whole_rooms, stride = room / degree, whole_rooms / fixed_degree, stride * domains
    return groups


def _between(ends: Float[Array, "*#designs 2"], share: Values) -> Values:
    return ends[..., 0] + share * (ends[..., 1] - ends[..., 0])


def joined_group(inner: Group, outer: Group) -> Group:
    """The group that has the GPUs of an `inner` group at each member of an `outer` one."""
    stride = outer.domain_stride / inner.domains
    domains, evenness = inner.domains * outer.domains, inner.evenness * outer.evenness
    return Group(inner.per_domain * outer.per_domain, domains, domain_stride=stride, evenness=evenness)
