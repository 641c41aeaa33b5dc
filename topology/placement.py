"""Placing nested parallel groups on HB domains."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike

from jaxsim.topology import clos
from jaxsim.topology.group import Group, Values
from jaxsim.topology.link import as_float


def nested_groups(degrees: Sequence[ArrayLike], hb_domain_size: ArrayLike) -> list[Group]:
    """The group of each degree, innermost first. Domains need not be filled.

    What fits in a domain is never split, and the rest is spread evenly over the fewest domains. At a fractional
    `hb_domain_size` the count of domains is fractional too, and every derivative is that of this relaxation.
    """
    room, stride, groups = as_float(hb_domain_size), as_float(1), []
    is_whole = room % 1 == 0
    for degree in map(as_float, degrees):
        relaxed = jnp.where(degree > 1, degree / jnp.clip(room, 1, degree), 1)
        whole = jnp.ceil(degree / jnp.maximum(clos.rounded_down(room), 1))
        domains = clos.with_slope_of(relaxed, jnp.where(is_whole, whole, relaxed))
        per_domain = degree / domains
        evenness = lax.stop_gradient(jnp.where(is_whole, jnp.floor(per_domain) / per_domain, 1))
        groups.append(Group(per_domain, domains, stride, as_float(0), evenness))
        room, stride = room / degree, stride * domains
    return groups


def joined_group(inner: Group, outer: Group) -> Group:
    """All the GPUs of an `inner` group at each place of an `outer` one."""
    stride: Values = outer.domain_stride / inner.domains
    domains, evenness = inner.domains * outer.domains, inner.evenness * outer.evenness
    return Group(inner.per_domain * outer.per_domain, domains, stride, as_float(0), evenness)
