"""Which measured rows may train a pack."""

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.costs.pack import spec_sheet
from jaxsim.fit.pack.rows import ByRow, work_in_seconds
from jaxsim.specs import Gpu

TOO_FAST = "faster than the GPU's peak"

_CLOCK_MARGIN = 1.1  # Spec sheets assume a clock that a cool GPU can exceed.


def least_time_s(operator: str, rows: pd.DataFrame, gpu: Gpu) -> ByRow:
    """What physics allows. A benchmark repeats its kernel, so as much as the L2 cache holds may never be read."""
    if operator == "collectives":
        # Even if the switch does the sums, each GPU must receive what the others hold.
        return np.asarray(rows["bytes"] * (rows.gpus - 1) / rows.gpus / gpu.link_bandwidth_bytes_per_s / _CLOCK_MARGIN)
    work = work_in_seconds(operator, rows, spec_sheet(gpu))
    memory_s = work.bytes[:, 0] - gpu.l2_cache_bytes / gpu.memory_bandwidth_bytes_per_s
    return np.maximum(memory_s, work.flops[:, 0]) / _CLOCK_MARGIN


def usable_rows(operator: str, rows: pd.DataFrame, gpu: Gpu, provenance: Provenance) -> pd.DataFrame:
    """Leave out the rows that give a `reason` or an impossible time, and count them in `provenance` by `file`."""
    reason = rows.reason.mask((rows.reason == "") & ~rows.time_s.between(0, np.inf, "neither"), "no positive time")
    if len(rest := rows[reason == ""]):
        reason[rest.index[rest.time_s < least_time_s(operator, rest, gpu)]] = TOO_FAST
    for name, count in (rows.file + ": " + reason)[reason != ""].value_counts().sort_index().items():
        provenance.unusable_rows[str(name)] = provenance.unusable_rows.get(str(name), 0) + count
    return rows[reason == ""].drop(columns=["file", "reason"])
