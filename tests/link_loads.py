"""A fabric as single links, with every flow routed over them one at a time."""

from collections import Counter
from dataclasses import dataclass

from jaxsim.topology import make_fabric

HB_BYTES_PER_S, NIC_BYTES_PER_S = 7.0, 2.0


@dataclass(frozen=True)
class Wiring:
    kind: str
    domains: int
    size: int
    down: int  # Ports of a leaf switch.
    up: int

    def fabric(self):
        return make_fabric(
            "h100",
            self.domains * self.size,
            kind=self.kind,
            hb_domain_size=self.size,
            hb_bandwidth=HB_BYTES_PER_S,
            nic_bandwidth=NIC_BYTES_PER_S,
            radix=self.down + self.up,
            oversubscription=self.down / self.up,
        ).idealized()

    def leaf(self, gpu):
        domain, rail = divmod(gpu, self.size)
        return gpu // self.down if self.kind == "clos" else (rail, domain // self.down)

    def busiest_s(self, flows, forward):
        """For flows of (source, destination, bytes): the busiest HB link's time, and the NIC network's."""
        hb, nic = Counter(), Counter()
        for source, destination, sent in flows:
            relay = source
            if forward or source // self.size == destination // self.size:
                relay = source // self.size * self.size + destination % self.size
            if relay != source:
                hb.update({("out", source): sent, ("in", relay): sent})
            if relay != destination:
                assert self.kind != "rail-only" or (relay - destination) % self.size == 0
                nic.update({("out", relay): sent, ("in", destination): sent})
                if self.leaf(relay) != self.leaf(destination):
                    nic.update({("up", self.leaf(relay)): sent / self.up})
                    nic.update({("down", self.leaf(destination)): sent / self.up})
        return max(hb.values(), default=0) / HB_BYTES_PER_S, max(nic.values(), default=0) / NIC_BYTES_PER_S

    def phase_s(self, flows):
        """By the best route that the fabric has. Forwarding comes first; without it both links work at once."""
        forwarded_s = sum(self.busiest_s(flows, forward=True))
        if self.kind == "rail-only":
            return forwarded_s
        return min(forwarded_s, max(self.busiest_s(flows, forward=False)))

    def groups(self, per_domain, domains, stride, shifted=False):
        """Groups that tile the cluster, each a list of its domains' members. `shifted` moves on to other rails."""
        firsts = [first for first in range(self.domains) if first // stride % domains == 0]
        return [
            [
                [
                    (first + step * stride) * self.size + (rail + member + shifted * step * per_domain) % self.size
                    for member in range(per_domain)
                ]
                for step in range(domains)
            ]
            for first in firsts
            for rail in range(0, self.size, per_domain)
        ]


def ring(members, sent):
    return [(one, other, sent) for one, other in zip(members, [*members[1:], members[0]], strict=True) if one != other]
