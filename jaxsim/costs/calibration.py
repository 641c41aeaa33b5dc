"""What separates a running server from its kernels' times."""

import dataclasses
import math
from typing import Any

import equinox as eqx
from jaxtyping import ArrayLike, Float

from jaxsim.costs.numbers import as_float
from jaxsim.module import Module

LARGE_STEP_TOKENS = 256  # About where arithmetic takes over from reading the weights.
# Only a table of many deployments and loads can tell these from their families' multipliers.
REGIME_FIELDS = (
    *("large_dense", "moe_launch", "large_moe", "attention_launch"),
    *("all_reduce_latency", "small_all_reduce", "large_all_reduce"),
)


class Calibration(Module):
    """Multipliers on the time of each family of operators, and times on the host. The default changes nothing.

    The derivative with respect to a multiplier, at 1, is that family's effect.
    """

    dense: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    moe: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    prefill_attention: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    decode_attention: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    head: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    # On the part of a collective's time that is latency, and the part that is bytes. So above 1 is slower.
    collective_latency: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    collective_bandwidth: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    step_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=as_float)  # Added to every step,
    sequence_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=as_float)  # and for each sequence in it.
    front_end_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=as_float)  # From the client to the engine.
    # Tokenising, for each prompt token and one request at a time.
    front_end_token_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=as_float)
    # What the host takes to launch a layer without a CUDA graph. A step lasts at least that long for each layer.
    eager_layer_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=as_float)
    # Further multipliers, on a part of a family's time: that of no tokens, what a small step adds to it, or what a
    # large step adds to the largest small one. Attention's launch is the part that no context lengthens.
    large_dense: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    moe_launch: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    large_moe: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    attention_launch: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    all_reduce_latency: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    small_all_reduce: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)
    large_all_reduce: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_float)


def stacked(*calibrations: Calibration) -> Calibration:
    """Factors multiply and times add. A time may be negative in one of them, but their sum stops at 0."""
    fields = {
        field.name: [getattr(each, field.name) for each in calibrations] for field in dataclasses.fields(Calibration)
    }
    return Calibration(
        **{name: _at_least_0(sum(terms)) if name.endswith("_s") else math.prod(terms) for name, terms in fields.items()}
    )


def _at_least_0(time_s: Any) -> Any:
    return time_s * (time_s >= 0)
