"""The fitted ratios between a GPU pack's inference kernels and a training run's."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxtyping import ArrayLike, Float

TRAINING_SCALE_FILE = Path(__file__).parent / "builtin" / "scale.json"


class TrainingScale(NamedTuple):
    """Multipliers on times that come from the GPU's own pack or spec sheet, so that they carry over to another GPU.

    Attributes:
        matmul: On GEMMs, experts and FlashAttention, as the pack times them. Default 1, as for the others.
        stream: On kernels that only read and write, timed at the memory's bandwidth.
        unfused_attention: On unfused attention, timed as two GEMMs and its scores' trips to memory.
        collective: On collectives, as they were timed alone.
    """

    matmul: Float[ArrayLike, "*#layouts"] = 1.0
    stream: Float[ArrayLike, "*#layouts"] = 1.0
    unfused_attention: Float[ArrayLike, "*#layouts"] = 1.0
    collective: Float[ArrayLike, "*#layouts"] = 1.0

    def times(self, factors: Mapping[str, float]) -> "TrainingScale":
        """These ratios, each multiplied by the factor of its name if there is one."""
        return TrainingScale(*(ratio * factors.get(name, 1.0) for name, ratio in self._asdict().items()))


@functools.cache
def builtin_scale() -> TrainingScale:
    """The ratios that were fitted to published runs."""
    return TrainingScale(**json.loads(TRAINING_SCALE_FILE.read_text(encoding="utf-8"))["scale"])
