"""What separates a running server from its kernels' times."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Float


def _as_number(value: ArrayLike) -> ArrayLike:
    # Host values stay on the host, where building and checking one costs nothing.
    return value.astype(float) if isinstance(value, jax.Array) else np.asarray(value, float)


class Calibration(eqx.Module):
    """Multipliers on the time of each family of operators, and times on the host. The default changes nothing.

    The derivative with respect to a multiplier, at 1, is that family's effect.
    """

    dense: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    moe: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    prefill_attention: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    decode_attention: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    head: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    # On the part of a collective's time that is latency, and the part that is bytes. So above 1 is slower.
    collective_latency: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    collective_bandwidth: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=_as_number)
    step_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=_as_number)  # Added to every step,
    sequence_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=_as_number)  # and for each sequence in it.
    front_end_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=_as_number)  # From the client to the engine.
    # Tokenising, for each prompt token and one request at a time.
    front_end_token_s: Float[ArrayLike, ""] = eqx.field(default=0.0, converter=_as_number)
