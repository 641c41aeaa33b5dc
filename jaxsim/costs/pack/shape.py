"""What every operator's shape provides."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxsim.costs.pack.precision import PRECISIONS
from jaxsim.errors import InputError
from jaxsim.specs.names import suggest
from jaxsim.specs.precision import Precision


@dataclasses.dataclass(frozen=True)
class Shape:
    """What stays the same from step to step, on one GPU. The fit gives the numbers as arrays, one entry a row."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, str):
                if value not in PRECISIONS:
                    raise InputError(f"Unknown {name} {value!r}. {suggest(value, PRECISIONS)}")
            elif not np.all(value >= 0 if name in self.may_be_zero else value > 0):
                raise InputError(f"{self} has no meaning: {name} must be positive.")

    @property
    def kernel_precision(self) -> Precision:
        """The precision that selects the kernel."""
        raise NotImplementedError

    def dimensions(self) -> dict[str, Any]:
        """The numbers whose measured ranges a pack records."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, str)}

    def features(self) -> Float[np.ndarray, "*rows features"]:
        """What the learned correction may depend on."""
        raise NotImplementedError
