"""The networks, prices, GPU figures and layouts of one job's designs, as columns."""

import functools
from typing import Any

import numpy as np

from jaxsim.search.outcomes import Columns, Index, Outcomes, groups
from jaxsim.search.settings import LAYOUT_FIELDS, PRICES, SPEC, Settings, check_spec
from jaxsim.topology import FABRICS
from jaxsim.topology.bill import check_price
from jaxsim.topology.fabric import check_sizes, checked_link
from jaxsim.training import Job
from jaxsim.training.recipe import check_choice
from jaxsim.training.space import code_of


def whole_columns(job: Job, fixed: Settings, designs: Columns, count: int) -> Columns:
    """With what is fixed or left to the job. Such a column has a stride of 0, and takes no memory."""
    return {
        name: np.broadcast_to(np.array(value, object if isinstance(value, str) else None), count)
        for name, value in (_defaults(job) | fixed).items()
    } | designs


def _defaults(job: Job) -> Settings:
    fabric, gpu = job.fabric, job.hardware.gpu
    return {
        "fabric": FABRICS[int(fabric.kind)],
        "hb_domain_size": min(gpu.hb_domain_size, job.gpus),
        **({"gpu_power_w": gpu.power_w} if gpu.power_w else {}),
        "radix": int(fabric.radix),
        "oversubscription": float(fabric.oversubscription),
        **{f"{name}_bandwidth": float(getattr(fabric, name).bandwidth_bytes_per_s) for name in ("hb", "nic")},
        **{f"{name}_latency": float(getattr(fabric, name).latency_s) for name in ("hb", "nic")},
    }


def check_columns(job: Job, columns: Columns, index: Index, outcomes: Outcomes) -> None:
    """Refuses by the checks that one design gets, made on only a few of the values."""

    def check(name: str, value: Any) -> None:
        link, _, part = name.partition("_")
        if name in LAYOUT_FIELDS:
            code_of(LAYOUT_FIELDS[name], value)
        elif name in SPEC:
            check_spec(job.hardware.gpu, name, value)
        elif name in PRICES:
            check_price(name, value)
        elif name == "fabric":
            check_choice("--fabric", value, FABRICS)
        elif part in ("bandwidth", "latency"):
            checked_link(link, value if part == "bandwidth" else None, value if part == "latency" else None, 1, 0)

    for name, values in columns.items():
        outcomes.check(index, values, functools.partial(check, name))
    domains, radixes = columns["hb_domain_size"], columns["radix"]
    for group in groups([values[index] for values in (domains, radixes) if values.strides[0]], len(index)):
        sizes = job.gpus, domains[index[group[0]]].item(), radixes[index[group[0]]].item()
        outcomes.check(index[group], columns["oversubscription"], functools.partial(check_sizes, *sizes))
