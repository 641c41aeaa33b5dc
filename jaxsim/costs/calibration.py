"""What separates a running server from its kernels' times."""

import equinox as eqx
from jaxtyping import ArrayLike, Float

from jaxsim.costs.numbers import as_float


class Calibration(eqx.Module):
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
