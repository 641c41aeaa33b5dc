"""What a reader hands to the fit, whatever the profile's format. Times are seconds, on one GPU."""

from dataclasses import dataclass

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.specs import Gpu, ModelShape


@dataclass(frozen=True)
class Measurements:
    """The rows of one tensor-parallel size."""

    layer: pd.DataFrame  # size (tokens), time_s
    embedding: pd.DataFrame  # size (tokens), time_s
    head: pd.DataFrame  # size (sequences), time_s
    attention: pd.DataFrame  # The fields of `AttentionWork`, time_s
    moe: pd.DataFrame | None  # assignments, experts, time_s


@dataclass(frozen=True)
class Profile:
    model: ModelShape
    gpu: Gpu
    provenance: Provenance
    by_degree: dict[int, Measurements]
