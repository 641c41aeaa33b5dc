"""The cost files that come with jaxsim."""

import functools
from pathlib import Path

from jaxsim.costs.costs import Costs
from jaxsim.costs.storage import load_costs
from jaxsim.errors import InputError
from jaxsim.specs import Gpu, ModelShape

BUILTIN_FOLDER = Path(__file__).parent / "builtin"


def builtin_costs(model: ModelShape, gpu: Gpu) -> Costs:
    """The built-in costs that were profiled with this model's kernels on this GPU."""
    for costs in _all_builtin():
        if costs.gpu.name == gpu.name and costs.model.kernel_shape == model.kernel_shape:
            return costs
    pairs = ", ".join(f"{costs.model.name} on {costs.gpu.name}" for costs in _all_builtin())
    raise InputError(
        f"There are no built-in costs for {model.name} on {gpu.name}, only for {pairs}. "
        "Fit a profile with `jaxsim fit` and give the result as --costs."
    )


@functools.cache
def _all_builtin() -> tuple[Costs, ...]:
    return tuple(load_costs(path) for path in sorted(BUILTIN_FOLDER.glob("*.json")))
