"""Times of collectives: those inside one HB domain train the pack, and those across nodes measure the NIC."""

import dataclasses

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.pack import COLLECTIVES
from jaxsim.fit.pack.usable import TOO_FAST, least_time_s
from jaxsim.fit.table import Table
from jaxsim.specs import Gpu

_GPUS_A_SERVER = 8  # A larger HB domain spans several hosts.


def usable_collectives(table: Table, gpu: Gpu) -> pd.DataFrame:
    """The rows as `Profile.collectives` holds them."""
    table.drop((table.rows["bytes"] == 0) | (table.rows.gpus < 2), "nothing to send")
    rows = table.rows
    in_rack = (rows.gpus <= gpu.hb_domain_size) & (gpu.hb_domain_size > _GPUS_A_SERVER)
    table.rows = rows = rows.assign(nodes=rows.nodes.mask(in_rack, 1))
    is_modelled = rows.kind.isin(COLLECTIVES) | ((rows.kind == "send_recv") & (rows.nodes > 1))
    table.drop(~is_modelled, "a collective that no step uses")
    table.drop(table.rows.time_s < least_time_s("collectives", table.rows, gpu), TOO_FAST)
    return table.rows[["kind", "gpus", "nodes", "bytes", "time_s"]].reset_index(drop=True)


def with_measured_nic(gpu: Gpu, rows: pd.DataFrame, provenance: Provenance) -> Gpu:
    """`gpu` with the best rate that any collective across nodes sustained. Each shows only that the NIC is no slower."""
    by_run = rows.groupby(["kind", "gpus", "nodes"])
    large = rows[rows["bytes"] >= by_run["bytes"].transform("max") / 4]  # Where latency matters least.
    rates = (_nic_bytes(large) / large.time_s).groupby([large.kind, large.gpus, large.nodes]).median()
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
