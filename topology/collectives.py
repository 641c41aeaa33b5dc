"""The time of a collective or a send, over HB domains and the NIC network. All of it is elementwise."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike

from jaxsim.arrays import as_float
from jaxsim.costs.pack.collective import COLLECTIVES, ring_share
from jaxsim.errors import InputError, suggest
from jaxsim.topology.clos import Values
from jaxsim.topology.fabric import Fabric
from jaxsim.topology.group import Group

# A time, given the shares of NIC bytes that are forwarded to another rail first, and that leave their leaf switch.
_Routed = Callable[[Values, Values], Values]
# An assumption on efficiency: NCCL's send has few channels to its one peer, whereas one-sided reads and writes keep
# many transfers in flight, as its all-to-all does.
_ONE_SIDED = "all_to_all"


def collective_s(fabric: Fabric, kind: str, tensor_bytes: ArrayLike, group: Group) -> Values:
    """Time a collective. Every number broadcasts, and may be traced.

    Args:
        fabric: The network.
        kind: "all_reduce", "all_gather", "reduce_scatter" or "all_to_all", as NCCL does them; or "graph_all_reduce",
            which is vLLM's own kernel inside a domain.
        tensor_bytes: As nccl-tests counts them: the whole tensor, or for all-to-all one GPU's buffer with its own part.
        group: Where the GPUs that take part sit.

    Returns:
        The time in seconds, which is 0 on one GPU.
    """
    if kind not in COLLECTIVES:
        raise InputError(f"Unknown collective {kind!r}. {suggest(kind, COLLECTIVES)}")
    tensor_bytes = as_float(tensor_bytes)
    if kind == "all_to_all":
        time_s = _all_to_all_s(fabric, tensor_bytes, group)
    elif kind == "graph_all_reduce":
        own_s = _in_one_domain_s(fabric, kind, tensor_bytes, group.per_domain)
        time_s = _blend(own_s, _ring_s(fabric, "all_reduce", tensor_bytes, group), _is_several(group.domains))
    else:
        time_s = _ring_s(fabric, kind, tensor_bytes, group)

    def on_pcie_s() -> Values:
        # The way to a NIC is the same link and the same bridges, so a group gains nothing by being spread.
        return jnp.maximum(time_s, fabric.is_on_pcie * _in_one_domain_s(fabric, kind, tensor_bytes, group.size))

    return lax.cond(jnp.any(fabric.is_on_pcie), on_pcie_s, lambda: time_s)


def send_s(
    fabric: Fabric,
    message_bytes: ArrayLike,
    domains_apart: ArrayLike,
    cross_rail: ArrayLike = 0.0,
    *,
    one_sided: bool = False,
) -> Values:
    """Time a message between two GPUs, while every GPU sends as far. Every number broadcasts, and may be traced.

    Args:
        fabric: The network.
        message_bytes: The size of the message.
        domains_apart: How many HB domains away the receiver is, or 0 for the sender's own.
        cross_rail: 1 if the receiver is on another rail. The default is 0.
        one_sided: Whether it is an RDMA read or write. By default it is NCCL's send, which is slower.

    Returns:
        The time in seconds.
    """
    message_bytes, domains_apart, pair = as_float(message_bytes), as_float(domains_apart), as_float(2)
    # Packs time no send, but NCCL's all-to-all of two GPUs is one each way.
    hb_latency_s = _hb_latency_s(fabric, "all_to_all", pair)
    hb_s = _hb_tensor_s(fabric, "all_to_all", 2 * message_bytes, pair) / 2

    def routed_s(forwarded: Values, leaving: Values) -> Values:
        nic_s = _nic_s(fabric, _ONE_SIDED if one_sided else "send_recv", message_bytes, leaving)
        nic_s = jnp.maximum(nic_s, fabric.is_on_pcie * hb_s)
        forward_s = forwarded * hb_s
        overlap_s = fabric.pipelining * jnp.minimum(nic_s, forward_s)
        return fabric.nic.latency_s + forwarded * hb_latency_s + nic_s + forward_s - overlap_s

    leaving = jnp.minimum(domains_apart / fabric.domains_per_leaf, 1)
    remote_s = _best_route_s(fabric, routed_s, as_float(cross_rail), leaving)
    return _blend(hb_latency_s + hb_s, remote_s, jnp.minimum(domains_apart, 1))


def dispatch_s(fabric: Fabric, token_bytes: ArrayLike, choices: ArrayLike, group: Group, *, merged: bool) -> Values:
    """Time DeepEP's dispatch or combine, in which each GPU writes its tokens to their experts, to all peers at once.

    Args:
        fabric: The network.
        token_bytes: The size of all of one GPU's tokens.
        choices: The experts for each token, drawn evenly from the group.
        group: Where the experts' GPUs sit.
        merged: False for the low-latency kernels, which send a copy for each expert, straight to its GPU. True for the
            high-throughput ones, which first exchange counts, then send one copy along the rail to each domain that has
            a chosen expert, and from there one to each such GPU.

    Returns:
        The time in seconds.
    """
    kind, token_bytes, local, domains = "all_to_all", as_float(token_bytes), group.per_domain, group.domains
    if merged:
        copies = group.size * (1 - (1 - 1 / group.size) ** choices)
        hb_share, cross_rail = ring_share(kind, local), group.cross_rail
        nic_copies = (domains / group.evenness - 1) * (1 - (1 - 1 / domains) ** choices)
    else:
        copies, hb_share, cross_rail = as_float(choices), (local - 1) / group.size, _crossing_rails(group)
        nic_copies = copies * (1 - group.evenness / domains)
    copies_s, spans = _hb_tensor_s(fabric, kind, copies * token_bytes, local), _is_several(domains)
    hb_latency_s = _hb_latency_s(fabric, kind, jnp.minimum(group.size, 2))
    exchanges = 2 if merged else 1  # Counts go before the tokens.
    # Between one domain and two it eases in, so that a relaxed group never gains by spilling onto idle NICs.
    overlap = fabric.pipelining * spans * (2 - spans)

    def routed_s(forwarded: Values, leaving: Values) -> Values:
        hb_s = (hb_share + forwarded * nic_copies / copies) * copies_s
        nic_s = _nic_s(fabric, _ONE_SIDED, nic_copies * token_bytes, leaving)
        latency_s = hb_latency_s + spans * (fabric.nic.latency_s + forwarded * fabric.hb.latency_s)
        return exchanges * latency_s + _blend(hb_s + nic_s, jnp.maximum(hb_s, nic_s), overlap)

    return _best_route_s(fabric, routed_s, cross_rail, _leaving_for_all(fabric, group))


def _in_one_domain_s(fabric: Fabric, kind: str, tensor_bytes: Values, gpus: Values) -> Values:
    return _hb_latency_s(fabric, kind, gpus) + ring_share(kind, gpus) * _hb_tensor_s(fabric, kind, tensor_bytes, gpus)


def _ring_s(fabric: Fabric, kind: str, tensor_bytes: Values, group: Group) -> Values:
    """The time of a ring collective.

    With phases in turn, there are rings in the domains and then along the rails. Pipelined, NCCL's rings pass through
    all the GPUs.
    """
    local, domains, size, passes = group.per_domain, group.domains, group.size, COLLECTIVES[kind]
    rail_bytes = tensor_bytes / (local * group.evenness)  # Each NIC of a domain takes its part of the tensor.
    local_share = (local - 1) / local
    spans = _is_several(domains)

    whole_s = _hb_tensor_s(fabric, kind, tensor_bytes, local)
    hb_latency_s = _hb_latency_s(fabric, kind, local)
    # NCCL has trees for the all-reduce, which move a ring's bytes in fewer hops.
    rail_hops = passes * (jnp.log2(domains) if kind == "all_reduce" else domains - 1)
    rail_sent = ring_share(kind, domains) * rail_bytes

    # The long ring's messages are smaller by the number of domains, and so is the size that sets their efficiency.
    pieces_s = domains * _hb_tensor_s(fabric, kind, tensor_bytes / domains, local)
    ring_hb_latency_s = _hb_latency_s(fabric, kind, size - domains + 1)

    def routed_s(forwarded: Values, leaving: Values) -> Values:
        hop_s = fabric.nic.latency_s + forwarded * fabric.hb.latency_s
        rails_s = rail_hops * hop_s + _nic_s(fabric, kind, rail_sent, leaving)
        forward_s = forwarded * ring_share(kind, domains) * whole_s / (local * group.evenness)
        in_turn_s = hb_latency_s + passes * local_share * whole_s + forward_s + rails_s

        # A ring moves in step, at the pace of its slowest link.
        sent = ring_share(kind, size)
        ring_hb_s = ring_hb_latency_s + sent * (local_share + forwarded / (local * group.evenness)) * pieces_s
        ring_nic_s = passes * (size - 1) * hop_s + _nic_s(fabric, kind, sent * rail_bytes, leaving)
        ring_s = jnp.maximum(ring_hb_s, ring_nic_s)
        if kind == "all_reduce":
            pipelined_s = jnp.minimum(ring_s, in_turn_s)
        else:
            # NCCL's low-latency protocol waits for a NIC only between domains. But half of its bytes are flags, and
            # NCCL caps its rate near one NIC's.
            flagged_s = 2 * jnp.maximum(
                ring_hb_s - ring_hb_latency_s, _nic_s(fabric, kind, sent * tensor_bytes, leaving)
            )
            pipelined_s = jnp.minimum(ring_s, ring_hb_latency_s + rail_hops * hop_s + flagged_s)
        return _blend(in_turn_s, pipelined_s, fabric.pipelining * spans)

    # Of a ring's links from the members under one leaf, only the last goes up.
    on_leaf = _domains_on_leaf(fabric, group)
    leaving = jnp.clip(domains - on_leaf, 0, 1) / on_leaf
    return _best_route_s(fabric, routed_s, group.cross_rail, leaving)


def _all_to_all_s(fabric: Fabric, tensor_bytes: Values, group: Group) -> Values:
    """The time of an all-to-all, which has a round for each domain.

    If it is forwarded, a round's data first crosses the HB domain to the rail that it is for.
    """
    kind, local, domains = "all_to_all", group.per_domain, group.domains
    spans = _is_several(domains)
    remote_bytes = tensor_bytes * (1 - group.evenness / domains)
    hb_latency_s = _hb_latency_s(fabric, kind, local)
    round_s = _hb_tensor_s(fabric, kind, tensor_bytes / domains, local)  # If all of a round's bytes crossed.
    own_domain_s = hb_latency_s + ring_share(kind, local) * round_s

    def routed_s(forwarded: Values, leaving: Values) -> Values:
        nic_s = (domains - 1) * fabric.nic.latency_s + _nic_s(fabric, kind, remote_bytes, leaving)
        hop_s = forwarded * spans * fabric.hb.latency_s
        first_s = hop_s + forwarded * spans * round_s
        hb_s = own_domain_s + hop_s + forwarded * (domains - 1) * round_s
        # The NIC waits for the first round to be forwarded. Unforwarded, there is one phase, with both links at work.
        pipelined_s = jnp.maximum(hb_s, first_s + nic_s)
        in_turn_s = jnp.where(forwarded > 0, hb_s + nic_s, pipelined_s)
        return _blend(in_turn_s, pipelined_s, fabric.pipelining)

    return _best_route_s(fabric, routed_s, _crossing_rails(group), _leaving_for_all(fabric, group))


def _crossing_rails(group: Group) -> Values:
    """The share of an all-to-all's NIC bytes that are for another rail.

    Even in a group that keeps to the same rails, only one of a domain's members is on the sender's.
    """
    return 1 - (1 - group.cross_rail) / group.per_domain


def _leaving_for_all(fabric: Fabric, group: Group) -> Values:
    """The share of the group's other domains that are under another leaf."""
    return jnp.maximum(group.domains - _domains_on_leaf(fabric, group), 0) / jnp.maximum(group.domains - 1, 1)


def _best_route_s(fabric: Fabric, routed_s: _Routed, cross_rail: Values, leaving: Values) -> Values:
    """The time by the best route that the fabric has.

    Rail-only must forward what crosses rails. The others have a spine, and forward only if that is faster.
    """
    forwarded_s = routed_s(cross_rail, leaving)
    by_spine = cross_rail * fabric.is_kind("rail-optimized")  # Its rails share no leaf.
    direct_s = routed_s(jnp.zeros(()), _blend(leaving, jnp.ones(()), by_spine))
    return jnp.where(fabric.is_kind("rail-only") | (forwarded_s < direct_s), forwarded_s, direct_s)


def _nic_s(fabric: Fabric, kind: str, sent_bytes: Values, leaving: Values) -> Values:
    """The NIC's time, or the leaf's uplinks' if they take longer over the share that leaves it."""
    # Uplinks that do not block are exactly full when all leaves, and that tie must not give `leaving` a slope.
    leaving = jnp.where(fabric.oversubscription > 1, leaving, lax.stop_gradient(leaving))
    uplink_load = leaving * fabric.oversubscription * fabric.uplink_share
    s_per_byte = 1 / (fabric.nic.bandwidth_bytes_per_s * fabric.nic_efficiency[kind])
    return sent_bytes * s_per_byte * jnp.where(uplink_load >= 1, uplink_load, 1)


def _hb_tensor_s(fabric: Fabric, kind: str, tensor_bytes: Values, gpus: Values) -> Values:
    """The time for one HB link to carry a whole tensor, at the efficiency of its size."""
    link_bytes, bytes_per_s = fabric.hb_costs[kind].link_bytes(tensor_bytes, gpus), fabric.hb.bandwidth_bytes_per_s
    measured_s = link_bytes * (1 / jnp.maximum(bytes_per_s, fabric.least_rating_bytes_per_s))
    capped_s = tensor_bytes * ((bytes_per_s < fabric.least_rating_bytes_per_s) / bytes_per_s)
    return jnp.maximum(measured_s, capped_s)


def _hb_latency_s(fabric: Fabric, kind: str, gpus: Values) -> Values:
    return fabric.hb_costs[kind].hops(gpus) * fabric.hb.latency_s


def _domains_on_leaf(fabric: Fabric, group: Group) -> Values:
    """How many of the group's domains are under one leaf switch."""
    return jnp.maximum(fabric.domains_per_leaf / group.domain_stride, 1)


def _is_several(count: Values) -> Values:
    """0 at one and 1 from two, with a ramp between so that relaxed counts meet no jump."""
    return jnp.minimum(count - 1, 1)


def _blend(start: Values, end: Values, share: Values) -> Values:
    return (1 - share) * start + share * end
