"""Times of collectives: those inside one HB domain train the pack, and those across nodes measure the NIC."""

import dataclasses

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.monotone import Sizes
from jaxsim.costs.pack import COLLECTIVES, Collective, GpuPack
from jaxsim.fit.pack.collectives import fit_collective
from jaxsim.fit.pack.usable import TOO_FAST, least_time_s
from jaxsim.fit.table import Table
from jaxsim.specs import Gpu

_GPUS_A_SERVER = 8  # A larger HB domain spans several hosts.
_LARGE_BYTES = 2**24  # From here, bandwidth and not latency sets a collective's time.
_MESSAGE_BYTES = 2 ** np.arange(10, 31)  # From one token's activations to past any step's.


def usable_collectives(table: Table, gpu: Gpu) -> pd.DataFrame:
    """The rows as `Profile.collectives` holds them."""
    table.drop((table.rows["bytes"] == 0) | (table.rows.gpus < 2), "nothing to send")
    rows = table.rows
    in_rack = (rows.gpus <= gpu.hb_domain_size) & (gpu.hb_domain_size > _GPUS_A_SERVER)
    table.rows = rows = rows.assign(nodes=rows.nodes.mask(in_rack, 1))
    is_modelled = rows.kind.isin(COLLECTIVES) | ((rows.kind == "send_recv") & (rows.nodes > 1))
    table.drop(~is_modelled, "a collective that no step uses")
    table.drop((table.rows.nodes > 1) & (table.rows["bytes"] < _LARGE_BYTES), "too small to measure the NIC")
    table.drop(table.rows.time_s < least_time_s("collectives", table.rows, gpu), TOO_FAST)
    return table.rows[["kind", "gpus", "nodes", "bytes", "time_s"]].reset_index(drop=True)


def with_unmeasured_messages(pack: GpuPack, base: GpuPack, notes: list[str]) -> GpuPack:
    """Take from `base` the numbers of GPUs and the small messages that the collectives fitted in `pack` lack.

    Logs often start at megabytes, where a decode step sends kilobytes.
    """
    fitted = [kind for kind, each in pack.collectives.items() if each is not base.collectives.get(kind)]
    collectives = dict(pack.collectives)
    for kind in fitted:
        own = pack.collectives[kind]
        curves = dict(zip(own.gpu_counts, own.link_bytes, strict=True))
        tables = [
            _messages(pack, base, kind, gpus, np.array(curves[gpus].knots if gpus in curves else [], int))
            for gpus in sorted({*curves, *base.collective(kind, 2).gpu_counts})
        ]
        collectives[kind] = fit_collective(kind, pd.concat(tables), pack.spec)
        knots = [knot for curve in own.link_bytes for knot in curve.knots]
        notes.append(
            f"{kind} was measured on {', '.join(map(str, curves))} GPUs, from {min(knots):,} to {max(knots):,} bytes. "
            "Other counts and smaller messages are the pack's."
        )
    if "all_reduce" in fitted and "graph_all_reduce" not in fitted:
        collectives["graph_all_reduce"] = _graph_all_reduce(pack, base, notes)
    return dataclasses.replace(pack, collectives=collectives)


def _messages(pack: GpuPack, base: GpuPack, kind: str, gpus: int, measured: Sizes) -> pd.DataFrame:
    """Times from `pack` at the `measured` sizes, and from `base` around them. Large ones extend by themselves."""
    measured_s = pack.collective_s(kind, measured, gpus)
    smaller = _MESSAGE_BYTES[measured.min(initial=2**62) > _MESSAGE_BYTES]
    larger = _MESSAGE_BYTES[(measured.max(initial=0) < _MESSAGE_BYTES) & (0 < measured.max(initial=0) < _LARGE_BYTES)]
    smaller_s = base.collective_s(kind, smaller, gpus).clip(max=measured_s.min(initial=np.inf))
    larger_s = base.collective_s(kind, larger, gpus).clip(min=measured_s.max(initial=0))
    sizes, times_s = np.r_[smaller, measured, larger], np.r_[smaller_s, measured_s, larger_s]
    return pd.DataFrame({"gpus": gpus, "bytes": sizes, "time_s": times_s})


def _graph_all_reduce(pack: GpuPack, base: GpuPack, notes: list[str]) -> Collective:
    """vLLM's own all-reduce, which these files do not time, uses the links that NCCL's large messages measured."""
    nccl, graph = pack.collectives["all_reduce"], base.collectives["graph_all_reduce"]
    in_base = base.collectives["all_reduce"].link_bytes[0].knots[-1]
    ratios = [
        float(pack.collective_s("all_reduce", size, gpus) / base.collective_s("all_reduce", size, gpus))
        for gpus, curve in zip(nccl.gpu_counts, nccl.link_bytes, strict=True)
        if (size := min(curve.knots[-1], in_base)) >= _LARGE_BYTES
    ]
    if not ratios:
        return graph
    ratio = float(np.median(ratios))
    notes.append(
        f"NCCL's large all-reduces took {ratio:.2f} times the pack's time. vLLM's own all-reduce, which "
        "tensor parallelism uses, keeps the pack's latency and has its time for each byte multiplied by that."
    )
    slowed = tuple(dataclasses.replace(curve, weights=ratio * curve.weights) for curve in graph.link_bytes)
    return dataclasses.replace(graph, link_bytes=slowed)


def with_measured_nic(gpu: Gpu, rows: pd.DataFrame, provenance: Provenance) -> Gpu:
    """`gpu` with the best rate that any collective across nodes sustained, since each is only a lower bound."""
    rates = (_nic_bytes(rows) / rows.time_s).groupby([rows.kind, rows.gpus, rows.nodes]).median()
    measured = dataclasses.replace(gpu, nic_bandwidth_bytes_per_s=float(rates.max()))
    provenance.notes.append(
        f"{len(rows):,} rows across nodes set the NIC to {rates.max() * 8e-9:.0f} Gb/s for each GPU, in place of "
        f"{gpu.nic_bandwidth_bytes_per_s * 8e-9:.0f}. They do not change a step inside one node."
    )
    return measured


def _nic_bytes(rows: pd.DataFrame) -> pd.Series:
    """The least that a GPU's NIC must send, if those of a node share the work evenly."""
    remote = rows["bytes"] * (rows.nodes - 1) / rows.nodes
    ring = remote * rows.kind.map(COLLECTIVES) * rows.nodes / rows.gpus
    # All-to-all data differs for every GPU, and in a ring of sends one NIC carries the whole message.
    return ring.mask(rows.kind == "all_to_all", remote).mask(rows.kind == "send_recv", rows["bytes"])
