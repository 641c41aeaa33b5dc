"""Collectives on more GPUs of an NVL72 rack than the four of one tray, from AISimulate's tables."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs.pack import Collective, GpuPack
from jaxsim.fit.pack.aiconfigurator import parquet_files, read_aiconfigurator
from jaxsim.fit.pack.collectives import fit_collective
from jaxsim.fit.pack.usable import usable_rows
from jaxsim.specs import Gpu

_ALL_REDUCE = "graph_all_reduce"
_SIZES_BYTES = 2.0 ** np.arange(8, 31)
_MULTI_NODE_GPU = "gb300"  # The only one whose multi-node kernel was timed. It has the GB200's links and switches.


def with_rack_collectives(pack: GpuPack, gpu: Gpu, tables: Path) -> GpuPack:
    """`pack`, extended past its largest number of GPUs.

    Across trays, vLLM all-reduces with FlashInfer's build of TensorRT-LLM's multi-node kernel, and leaves to NCCL
    the large messages for which that is faster.
    """
    provenance = pack.record.provenance

    def rows_of(files: list[Path]) -> pd.DataFrame:
        rows = pd.concat([read_aiconfigurator(file, provenance)[1] for file in files], ignore_index=True)
        return usable_rows("collectives", rows[rows.gpus > gpu.gpus_per_host], gpu, provenance)

    nccl = rows_of(parquet_files([tables / gpu.name / "nccl"]))
    multi_node = rows_of(sorted((tables / _MULTI_NODE_GPU / "trtllm").glob("custom_allreduce*")))
    collectives = {}
    for kind, rows in pd.concat([nccl, multi_node]).groupby("kind"):
        tray, rack = pack.collectives[str(kind)], fit_collective(str(kind), rows, pack.spec)
        collectives[str(kind)] = dataclasses.replace(
            tray,
            gpu_counts=tray.gpu_counts + rack.gpu_counts,
            measured_hops=np.concatenate([tray.measured_hops, rack.measured_hops]),
            link_bytes=tray.link_bytes + rack.link_bytes,
        )
    own = _no_slower_than_nccl(dataclasses.replace(pack, collectives=collectives))
    own = dataclasses.replace(own, borrowed_from=(gpu.gpus_per_host + 1, _MULTI_NODE_GPU))
    return dataclasses.replace(pack, collectives=collectives | {_ALL_REDUCE: own})


def _no_slower_than_nccl(pack: GpuPack) -> Collective:
    """This also mends vLLM's rows on two GB200s, over twice as long as NCCL's, SGLang's or TensorRT-LLM's."""
    rows = [
        pd.DataFrame({"gpus": gpus, "bytes": _SIZES_BYTES}).assign(
            time_s=np.minimum(*(pack.collective_s(kind, _SIZES_BYTES, gpus) for kind in (_ALL_REDUCE, "all_reduce")))
        )
        for gpus in pack.collectives[_ALL_REDUCE].gpu_counts
    ]
    return fit_collective(_ALL_REDUCE, pd.concat(rows), pack.spec)
