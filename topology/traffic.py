"""Who sends how much to whom in one iteration. On the host, and never with an entry for every pair."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsim.costs.pack.collective import ring_share
from jaxsim.errors import InputError
from jaxsim.specs.names import suggest
from jaxsim.topology.fabric import COLLECTIVE_KINDS

MAX_TRAFFIC_GPUS = 2**20
MAX_BINS = 4096
_KINDS = (*COLLECTIVE_KINDS, "pipeline")

Splits = Mapping[str, tuple[int, int]]  # By parallel dimension, innermost first: its degree in a domain, and across.
Members = Int[np.ndarray, "groups domains per_domain"]


@dataclass(frozen=True)
class Exchange:
    """All the calls of one collective in an iteration, with their tensors' bytes added up.

    For the kind "pipeline", `tensor_bytes` go each way between a model chunk and the next.
    """

    label: str  # What it counts as, such as "tp".
    kind: str  # One of `COLLECTIVE_KINDS`, or "pipeline".
    tensor_bytes: float
    over: tuple[str, ...] = ()  # The dimensions that a group spans. By default, the one named by the label.
    chunks: int = 1  # Of the model, on each pipeline stage.


class Pairs(NamedTuple):
    label: str
    source: Int[np.ndarray, " pairs"]
    destination: Int[np.ndarray, " pairs"]
    bytes_each: float


class Cliques(NamedTuple):
    """Groups in which each member sends to every other."""

    label: str
    members: Members
    bytes_each: float


@dataclass(frozen=True)
class Traffic:
    """GPU `i` is on rail `i % hb_domain_size` of domain `i // hb_domain_size`. Pairs are ordered."""

    gpus: int
    hb_domain_size: int
    pairs: tuple[Pairs, ...]
    cliques: tuple[Cliques, ...]

    def bytes_by_label(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for label, _, sent_bytes in self._sent():
            totals[label] = totals.get(label, 0.0) + sent_bytes
        return totals

    def shares(self) -> dict[str, float]:
        """Of all bytes, by label."""
        totals = self.bytes_by_label()
        return {label: sent_bytes / sum(totals.values()) for label, sent_bytes in totals.items()}

    def bytes_by_path(self) -> dict[str, float]:
        """Inside a domain, along a rail, and across both, which needs a spine or forwarding."""
        totals = dict.fromkeys(("hb", "rail", "cross_rail"), 0.0)
        for _, path, sent_bytes in self._sent():
            totals[path] += sent_bytes
        return totals

    def idle_share(self) -> float:
        """The share of pairs of GPUs that exchange nothing."""
        codes = [each.source * self.gpus + each.destination for each in self.pairs]
        source, destination = np.divmod(np.unique(np.concatenate([np.zeros(0, int), *codes])), self.gpus)
        group_of = {(groups := _group_of(each.members)).tobytes(): groups for each in self.cliques}.values()
        busy = int(np.all([groups[source] != groups[destination] for groups in group_of] or [source >= 0], 0).sum())
        # Inclusion and exclusion, for pairs that meet in the cliques of several exchanges.
        for count in range(1, len(group_of) + 1):
            for chosen in itertools.combinations(group_of, count):
                _, sizes = np.unique(np.stack(chosen), axis=1, return_counts=True)
                busy -= (-1) ** count * int(sizes @ (sizes - 1))
        return 1 - busy / max(self.gpus * (self.gpus - 1), 1)

    def heat_map(self, bins: int = 256, label: str | None = None) -> Float[np.ndarray, "bins bins"]:
        """Bytes from each run of GPUs (rows) to each other. With a bin for every GPU, it is the matrix itself."""
        if not 1 <= bins <= MAX_BINS:
            raise InputError(f"A heat map of {bins} bins cannot be drawn; give 1 to {MAX_BINS}.")
        bins = min(bins, self.gpus)
        bin_of, heat = np.arange(self.gpus) * bins // self.gpus, np.zeros((bins, bins))
        for pairs in self.pairs:
            if label in (None, pairs.label):
                np.add.at(heat, (bin_of[pairs.source], bin_of[pairs.destination]), pairs.bytes_each)
        for cliques in self.cliques:
            if label in (None, cliques.label):
                # Groups that fall in the same bins are added once.
                rows, repeats = np.unique(
                    bin_of[cliques.members.reshape(len(cliques.members), -1)], False, False, True, 0
                )
                for row, repeat in zip(rows, repeats, strict=True):
                    used, counts = np.unique(row, return_counts=True)
                    pair_counts = np.outer(counts, counts) - np.diag(counts)
                    heat[np.ix_(used, used)] += repeat * cliques.bytes_each * pair_counts
        return heat

    def _sent(self) -> list[tuple[str, str, float]]:
        """Label, path and bytes."""
        sent = []
        for label, source, destination, bytes_each in self.pairs:
            in_domain = np.sum(source // self.hb_domain_size == destination // self.hb_domain_size)
            on_rail = np.sum((source - destination) % self.hb_domain_size == 0)
            counts = {"hb": in_domain, "rail": on_rail, "cross_rail": len(source) - in_domain - on_rail}
            sent += [(label, path, float(count) * bytes_each) for path, count in counts.items()]
        for label, members, bytes_each in self.cliques:
            _, domains, local = members.shape
            counts = {"hb": local - 1, "rail": domains - 1, "cross_rail": (local - 1) * (domains - 1)}
            sent += [(label, path, float(count) * self.gpus * bytes_each) for path, count in counts.items()]
        return sent


def traffic_matrix(splits: Splits, exchanges: Sequence[Exchange]) -> Traffic:
    """Ring collectives run as one ring inside each domain and one along each rail."""
    degrees = [degree for split in splits.values() for degree in split]
    if any(degree < 1 or degree % 1 for degree in degrees) or math.prod(degrees) > MAX_TRAFFIC_GPUS:
        raise InputError(
            f"Give whole degrees of at least 1, for {MAX_TRAFFIC_GPUS:,} GPUs at most, not {dict(splits)}."
        )
    splits = {name: (int(inside), int(across)) for name, (inside, across) in splits.items()}
    pairs, cliques = [], []
    for each in exchanges:
        if each.kind not in _KINDS:
            raise InputError(f"Unknown exchange {each.kind!r}. {suggest(each.kind, _KINDS)}")
        if not 0 <= each.tensor_bytes < math.inf or each.chunks < 1:
            raise InputError(f"{each} has no meaning; give finite bytes from 0 up, and at least 1 chunk.")
        members = group_members(splits, *(each.over or (each.label,)))
        if each.kind == "pipeline":
            pairs += _pipeline(each, members)
        elif each.kind != "all_to_all":
            pairs += _rings(each, members)
        elif members[0].size > 1 and each.tensor_bytes:
            cliques.append(Cliques(each.label, members, each.tensor_bytes / members[0].size))
    used = tuple(each for each in pairs if each.bytes_each and len(each.source))
    return Traffic(int(math.prod(degrees)), math.prod(inside for inside, _ in splits.values()), used, tuple(cliques))


def group_members(splits: Splits, *over: str) -> Members:
    """The GPUs of every group that spans the named dimensions."""
    if unknown := [name for name in over if name not in splits]:
        raise InputError(f"There is no parallel dimension {unknown[0]!r}. Give one of {', '.join(splits)}.")
    names = list(splits)[::-1]
    shape = [splits[name][1] for name in names] + [splits[name][0] for name in names]
    across = [axis for axis, name in enumerate(names) if name in over]
    inside = [axis + len(names) for axis in across]
    grid = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), across + inside, range(-2 * len(across), 0))
    return grid.reshape(-1, math.prod(shape[axis] for axis in across), math.prod(shape[axis] for axis in inside))


def _rings(exchange: Exchange, members: Members) -> list[Pairs]:
    _, domains, local = members.shape
    by_axis = {1: ring_share(exchange.kind, domains) / local, 2: ring_share(exchange.kind, local)}
    return [
        Pairs(exchange.label, members.ravel(), np.roll(members, -1, axis).ravel(), share * exchange.tensor_bytes)
        for axis, share in by_axis.items()
    ]


def _pipeline(exchange: Exchange, members: Members) -> list[Pairs]:
    # Stages run back and forth through the domains, so that each leaves its domain on the rail where the next begins.
    stages = members.copy()
    stages[:, 1::2] = members[:, 1::2, ::-1]
    stages = stages.reshape(len(stages), -1)
    if stages.shape[1] == 1:
        return []
    links = (stages[:, :-1], stages[:, 1:], exchange.chunks), (stages[:, -1], stages[:, 0], exchange.chunks - 1)
    return [
        Pairs(exchange.label, source.ravel(), destination.ravel(), crossings * exchange.tensor_bytes)
        for one, other, crossings in links
        for source, destination in ((one, other), (other, one))
    ]


def _group_of(members: Members) -> Int[np.ndarray, " gpus"]:
    return np.argsort(members.ravel()) // members[0].size
