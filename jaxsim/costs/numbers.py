"""The numbers in a pytree."""

from typing import Any

import jax
import numpy as np


def as_float(value: Any) -> Any:
    """A float64 array. Host values stay on the host, where building and checking them costs next to nothing."""
    return value.astype(float) if isinstance(value, jax.Array) else np.asarray(value, float)
