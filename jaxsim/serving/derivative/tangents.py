"""Tangents that involve no schedule."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsim.serving.engine import Run
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Slo, Spread, Summary, Times, gap_spread


def summary_change(experiment: Experiment, run: Run, times: Times, itl: Spread, slo: Slo | None) -> Summary:
    """The tangent of the statistics, given those of what they are computed from."""
    values = times_of(run), gap_spread(run.gaps), experiment.slo
    return zeros(experiment.cache_summary(run)) | jax.jvp(experiment.summary, values, (times, itl, slo))[1]


def zeros(values: Any) -> Any:
    def zero_tangent(value: Array) -> Any:
        return jnp.zeros_like(value) if eqx.is_inexact_array(value) else np.zeros(value.shape, jax.dtypes.float0)

    return jax.tree.map(zero_tangent, values)
