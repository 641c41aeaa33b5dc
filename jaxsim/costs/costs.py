"""Everything in one cost file."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxsim.costs.kernels import KernelCosts
from jaxsim.errors import InputError
from jaxsim.specs import Gpu, ModelShape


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
    """Fitted kernel costs of one model on one GPU. The dictionaries are keyed by tensor-parallel size."""

    model: ModelShape
    gpu: Gpu
    provenance: Provenance
    held_out: dict[int, dict[str, HeldOutError]]
    by_degree: dict[int, KernelCosts]

    def kernels(self, model: ModelShape, tensor_parallel_size: int) -> KernelCosts:
        """The kernels for `model`, which may differ from the profiled one in depth and length but not in shape."""
        profiled = self.model.kernel_shape
        differences = [
            f"{name} is {size}, not {profiled[name]}"
            for name, size in model.kernel_shape.items()
            if size != profiled[name]
        ]
        if differences:
            raise InputError(
                f"These costs are for {self.model.name}, and {model.name} has other kernels: "
                f"{'; '.join(differences)}. Fit a profile of {model.name} with `jaxsim fit`."
            )
        model.check_tensor_parallel_size(tensor_parallel_size)
        if tensor_parallel_size not in self.by_degree:
            raise InputError(
                f"{self.model.name} on {self.gpu.name} was not profiled at tensor-parallel size "
                f"{tensor_parallel_size}. Choose {' or '.join(map(str, self.by_degree))}, or fit a profile that has it."
            )
        return jax.tree.map(jnp.asarray, self.by_degree[tensor_parallel_size])
