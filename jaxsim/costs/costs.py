"""The contents of a cost file."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxsim.costs.calibration import Calibration
from jaxsim.costs.kernels import KernelCosts
from jaxsim.costs.pack import GpuPack
from jaxsim.costs.provenance import HeldOutError, Provenance
from jaxsim.errors import InputError
from jaxsim.specs import Gpu, Model


@dataclass(frozen=True, eq=False)
class Costs:
    """What was measured on one GPU. `fit_profile` and `calibrate` make it, and `deploy(costs=...)` takes it.

    Attributes:
        model: The model that was profiled, or None if only a pack or a calibration was fitted. Such a file serves
            every model and size.
        gpu: The GPU. One without a spec sheet needs every family of operators measured.
        provenance: The files that it was fitted to.
        held_out: The errors on rows that the fit had not seen, by tensor-parallel size and family of operators.
        by_degree: The model's measured kernels, by tensor-parallel size. Any family of them may be missing.
        pack: A refitted pack, which prices whatever the kernels lack, and always the collectives. None is for the
            GPU's built-in pack, scaled to its spec sheet.
        calibration: Terms that apply to every step that the file prices.
        training: Factors on the built-in ratios of `TrainingScale`, by name.
    """

    model: Model | None
    gpu: Gpu
    provenance: Provenance
    held_out: dict[int, dict[str, HeldOutError]]
    by_degree: dict[int, KernelCosts]
    pack: GpuPack | None = None
    calibration: Calibration = field(default_factory=Calibration)
    training: dict[str, float] = field(default_factory=dict)

    def covers(self, model: Model, tensor_parallel_size: int) -> bool:
        """Whether kernels were measured for `model`, which may differ from the profiled one in depth and length."""
        same_kernels = self.model is not None and self.model.kernel_shape == model.kernel_shape
        return same_kernels and tensor_parallel_size in self.by_degree

    def nearest_degree(self, model: Model, tensor_parallel_size: int) -> int | None:
        """The profiled size to scale from, if `model` differs from the profiled one at most in its precisions."""
        if self.model is None or self.model.kernel_shape != model.in_precisions_of(self.model).kernel_shape:
            return None
        return min(self.by_degree, key=lambda degree: abs(math.log(degree / tensor_parallel_size)))

    def kernels(self, model: Model, tensor_parallel_size: int) -> KernelCosts:
        """What was measured for `model`. A file without a pack of its own refuses what it does not cover."""
        model.check_tensor_parallel_size(tensor_parallel_size)
        if self.covers(model, tensor_parallel_size):
            return jax.tree.map(jnp.asarray, self.by_degree[tensor_parallel_size])
        if self.pack is not None or self.model is None:
            return KernelCosts()
        profiled, wanted = self.model.kernel_shape, model.kernel_shape
        differences = [
            f"{name} is {wanted.get(name, 'absent')}, not {profiled.get(name, 'absent')}"
            for name in wanted | profiled
            if wanted.get(name) != profiled.get(name)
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
