"""The unknowns of the shipped calibration, and their priors."""

import math
from collections.abc import Collection

from jaxsim.costs.servers import EVERY_HOST, EXPERTS, MEASURED_FAMILIES, MEASURED_KERNELS, MLA, OLD_ENGINE
from jaxsim.fit.calibration import Term

# Where the fit starts, and the prior's mean. The first is a floor, which has no slope at 0.
START = {"eager_layer_s": 4e-4, "front_end_s": 5e-3, "front_end_token_s": 2e-6}

# Standard deviations, of a factor's logarithm or in seconds. A narrow group has only what it adds to the wider ones,
# and so is drawn towards them.
_HOST = {"front_end_s": 1e-2, "front_end_token_s": 3e-6, "eager_layer_s": 3e-4}
# Async scheduling hides the host behind the GPU, so what shows of it in short steps does not carry to slower GPUs.
_UNHIDDEN = {"step_s": 3e-4, "sequence_s": 5e-6}
_ALL_REDUCE = ("all_reduce_latency", "small_all_reduce", "large_all_reduce")
_ATTENTION = ("decode_attention", "attention_launch")
_SPREADS = {
    EVERY_HOST: _HOST,
    MEASURED_KERNELS: {"dense": 0.1, "large_dense": 0.2, "moe_launch": 0.4, "prefill_attention": 0.2}
    | _UNHIDDEN
    | dict.fromkeys(_ATTENTION, 0.2)
    | dict.fromkeys(_ALL_REDUCE, 0.3),
    **dict.fromkeys(
        MEASURED_FAMILIES, {"eager_layer_s": 1e-4} | dict.fromkeys(_ATTENTION, 0.2) | dict.fromkeys(_ALL_REDUCE, 0.3)
    ),
    MLA: {"attention_launch": 0.7},  # Its profiles ran the block's norms and RoPE unfused.
    EXPERTS: {"moe": 0.2, "large_moe": 0.4},
    OLD_ENGINE: {"moe_launch": 1.5},
    "KV": {"decode_attention": 0.15},
    "GEMM": {"dense": 0.05, "large_dense": 0.2},
    "MoE": {"moe": 0.2, "moe_launch": 0.25, "large_moe": 0.2},
}


def terms_for(groups: Collection[str]) -> list[Term]:
    """A group of one family's kernels in one precision is named after what it prices, which comes last."""
    return [
        Term((field,), spread, group, -START.get(field, 0.0) if _is_whole_time(field, group) else -math.inf)
        for group in sorted(groups)
        for field, spread in (_SPREADS.get(group) or _SPREADS[group.split()[-1]]).items()
    ]


def _is_whole_time(field: str, group: str) -> bool:
    return group == EVERY_HOST or field in _UNHIDDEN
