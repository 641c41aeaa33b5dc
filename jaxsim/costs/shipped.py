"""The cost files that come with jaxsim."""

import dataclasses
import functools
from pathlib import Path

from jaxsim.costs.costs import Costs, Provenance
from jaxsim.costs.storage import load_costs
from jaxsim.specs import BUILTIN_GPUS, Gpu, ModelShape

BUILTIN_FOLDER = Path(__file__).parent / "builtin"

_SPEEDS = ("memory_bandwidth_bytes_per_s", "bf16_flops_per_s")


def builtin_costs(model: ModelShape, gpu: Gpu, tensor_parallel_size: int = 1) -> Costs:
    """The built-in profile of this model's kernels on this GPU at this size, or else the GPU's pack alone."""
    stock = BUILTIN_GPUS.get(gpu.name)
    if stock is not None and all(getattr(gpu, speed) == getattr(stock, speed) for speed in _SPEEDS):
        for costs in _profiles(gpu.name):
            if costs.covers(model, tensor_parallel_size):
                return dataclasses.replace(costs, gpu=gpu)
    return Costs(None, gpu, Provenance(profiles=[], sha256={}, unusable_rows={}, notes=[]), {}, {})


@functools.cache
def _profiles(gpu_name: str) -> tuple[Costs, ...]:
    return tuple(load_costs(path) for path in sorted(BUILTIN_FOLDER.glob(f"{gpu_name}-*.json")))
