"""Everything in one cost file."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxsim.costs.calibration import Calibration
from jaxsim.costs.kernels import KernelCosts
from jaxsim.errors import InputError
from jaxsim.specs import Gpu, ModelShape

if TYPE_CHECKING:  # A pack records its `Provenance` too.
    from jaxsim.costs.pack import GpuPack


@dataclass(frozen=True)
class HeldOutError:
    """Absolute relative error, in percent, over rows that were each predicted by a fit that had not seen them."""

    rows: int
    mean_percent: float
    p90_percent: float
    worst_percent: float


@dataclass(frozen=True)
class Provenance:
    """Where the costs came from."""

    profiles: list[dict[str, str]]  # Each one's folder name, device, software versions and date.
    sha256: dict[str, str]  # By file.
    unusable_rows: dict[str, int]  # By file and reason.
    notes: list[str]


@dataclass(frozen=True, eq=False)
class Costs:
    """Measured costs on one GPU, laid over a pack. The dictionaries are keyed by tensor-parallel size.

    - `by_degree` holds what was measured for `model`: any subset of the families of `KernelCosts` at each size.
    - `pack` prices everything else, and always the collectives. If it is None, that is the built-in pack of `gpu`,
      scaled to its spec sheet; a `gpu` without a sheet needs every family measured.
    - A pack that was refitted, whole or in one operator such as the all-reduce, goes in `pack`. Such a file serves
      every model and size, and with nothing else in it has `model=None` and empty dictionaries.
    - `calibration` applies to every step that the file prices.
    """

    model: ModelShape | None
    gpu: Gpu
    provenance: Provenance
    held_out: dict[int, dict[str, HeldOutError]]
    by_degree: dict[int, KernelCosts]
    pack: "GpuPack | None" = None
    calibration: Calibration = field(default_factory=Calibration)
    training: dict[str, float] = field(default_factory=dict)  # Factors on the built-in ratios of `TrainingScale`.

    def covers(self, model: ModelShape, tensor_parallel_size: int) -> bool:
        """Whether kernels were measured for `model`, which may differ from the profiled one in depth and length."""
        same_kernels = self.model is not None and self.model.kernel_shape == model.kernel_shape
        return same_kernels and tensor_parallel_size in self.by_degree

    def nearest_degree(self, model: ModelShape, tensor_parallel_size: int) -> int | None:
        """The profiled size to scale from, if `model` differs from the profiled one at most in its precisions."""

        def shape(model: ModelShape) -> dict[str, Any]:
            return replace(model.in_precision("bf16"), kv_precision="bf16").kernel_shape

        if self.model is None or shape(self.model) != shape(model):
            return None
        return min(self.by_degree, key=lambda degree: abs(math.log(degree / tensor_parallel_size)))

    def kernels(self, model: ModelShape, tensor_parallel_size: int) -> KernelCosts:
        """What was measured for `model`. A file without a pack of its own refuses what it does not cover."""
        model.check_tensor_parallel_size(tensor_parallel_size)
        if self.covers(model, tensor_parallel_size):
            return jax.tree.map(jnp.asarray, self.by_degree[tensor_parallel_size])
        if self.pack is not None or self.model is None:
            return KernelCosts()
        profiled = self.model.kernel_shape
        differences = [
            f"{name} is {size}, not {profiled[name]}"
            for name, size in model.kernel_shape.items()
            if size != profiled[name]
        ]
        remedy = "fit a profile that has it, or give --gpu in place of --costs"
        if differences:
            raise InputError(
                f"These costs are for {self.model.name}, and {model.name} has other kernels: "
                f"{'; '.join(differences)}. Choose that model, {remedy}."
            )
        raise InputError(
            f"{self.model.name} on {self.gpu.name} was not profiled at tensor-parallel size "
            f"{tensor_parallel_size}. Choose {' or '.join(map(str, self.by_degree))}, {remedy}."
        )
