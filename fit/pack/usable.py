"""Which measured rows may train a pack."""

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.pack import spec_sheet
from jaxsim.fit.pack.rows import ByRow, roofline_s, work_in_seconds
from jaxsim.specs import Gpu

TOO_FAST = "faster than the GPU's peak"

_CLOCK_MARGIN = 1.1  # Spec sheets assume a clock that a cool GPU can exceed.
_SUSPECT_SHARE = 0.01
_HOST_LAUNCHES = 20  # No GPU takes this many times the usual launch to do next to nothing.
_HOST_JITTER = 5  # A call now and then takes several times its usual time.


def least_time_s(operator: str, rows: pd.DataFrame, gpu: Gpu) -> ByRow:
    """What physics allows. A benchmark repeats its kernel, so as much as the L2 cache holds may never be read."""
    if operator == "collectives":
        # Even if the switch does the sums, each GPU must receive what the others hold.
        received_bytes = rows["bytes"] * (rows.gpus - 1) / rows.gpus
        return np.asarray(received_bytes / gpu.link_bandwidth_bytes_per_s / _CLOCK_MARGIN)
    work = work_in_seconds(operator, rows, spec_sheet(gpu))
    memory_s = work.bytes[:, 0] - gpu.l2_cache_bytes / gpu.memory_bandwidth_bytes_per_s
    return np.maximum(memory_s, work.flops[:, 0]) / _CLOCK_MARGIN


def _waited_for_host(operator: str, rows: pd.DataFrame, gpu: Gpu) -> pd.Series:
    """Some kernels were timed without a CUDA graph, and then even the smallest takes as long as Python's call.

    The rows near that floor say nothing about the GPU. Larger ones, which outlast the call, do.
    """
    work = work_in_seconds(operator, rows, spec_sheet(gpu))
    launch_s = work.launch_s[:, 0]
    is_one_kernel = ~np.asarray(rows.get("with_projections", False))
    is_tiny = is_one_kernel & (roofline_s(work) < launch_s)
    tiny_s = rows.time_s.where(is_tiny).groupby([rows[name] for name in rows.filter(like="precision")])
    has_floor = tiny_s.transform("min") > _HOST_LAUNCHES * launch_s
    floor_s = tiny_s.transform("median")
    outlasts_call = (roofline_s(work) > floor_s) | ((rows.time_s > _HOST_JITTER * floor_s) & ~is_tiny)
    return has_floor & ~outlasts_call


def with_cached_reads(rows: pd.DataFrame, gpu: Gpu) -> pd.DataFrame:
    """Give decode rows `cached_s`, by which a server may be slower, if any of them shows that the L2 held its KV.

    A server's layers evict each other's KV, so those rows must not pull down the time for each token.
    """
    memory_s = work_in_seconds("decode", rows, spec_sheet(gpu)).bytes[:, 0]
    if (rows.time_s >= memory_s).all():
        return rows
    return rows.assign(cached_s=memory_s * (memory_s * gpu.memory_bandwidth_bytes_per_s <= gpu.l2_cache_bytes))


def usable_rows(operator: str, rows: pd.DataFrame, gpu: Gpu, provenance: Provenance) -> pd.DataFrame:
    """Leave out the rows that give a `reason` or an impossible time, and count them in `provenance` by `file`."""
    reason = rows.reason.mask((rows.reason == "") & ~rows.time_s.between(0, np.inf, "neither"), "no positive time")
    if len(rest := rows[reason == ""]):
        reason[rest.index[rest.time_s < least_time_s(operator, rest, gpu)]] = TOO_FAST
    if operator != "collectives" and len(rest := rows[reason == ""]):
        reason[rest.index[_waited_for_host(operator, rest, gpu)]] = "timed the host's call, not the GPU"
    for name, count in (rows.file + ": " + reason)[reason != ""].value_counts().sort_index().items():
        provenance.unusable_rows[str(name)] = provenance.unusable_rows.get(str(name), 0) + count
    for file, share in (reason == TOO_FAST).groupby(rows.file).mean().items():
        if share > _SUSPECT_SHARE:
            provenance.notes.append(
                f"{share:.0%} of the rows of {file} are faster than the peak of {gpu.name}, so the others may be wrong "
                "too. Check the GPU, or profile again."
            )
    return rows[reason == ""].drop(columns=["file", "reason"])
