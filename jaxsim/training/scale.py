"""The few constants between the packs' inference kernels and a training run. `jaxsim.fit.training` fits them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxtyping import ArrayLike, Float

TRAINING_SCALE_FILE = Path(__file__).parent / "builtin" / "scale.json"


class TrainingScale(NamedTuple):
    """Ratios to times that follow the GPU's own pack or spec sheet, so that they carry over to another GPU."""

    matmul: Float[ArrayLike, ""] = 1.0  # GEMMs, experts and FlashAttention, against the pack.
    stream: Float[ArrayLike, ""] = 1.0  # Kernels that only read and write, against the memory's bandwidth.
    unfused_attention: Float[ArrayLike, ""] = 1.0  # Against its GEMMs from the pack and its scores' traffic.
    collective: Float[ArrayLike, ""] = 1.0  # Against collectives that were timed alone.

    def times(self, factors: Mapping[str, float]) -> "TrainingScale":
        return TrainingScale(*(ratio * factors.get(name, 1.0) for name, ratio in self._asdict().items()))


@functools.cache
def builtin_scale() -> TrainingScale:
    return TrainingScale(**json.loads(TRAINING_SCALE_FILE.read_text(encoding="utf-8"))["scale"])
