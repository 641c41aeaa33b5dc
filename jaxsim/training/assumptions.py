"""The simplifications that can be switched on, and the presets that bundle them with a recipe."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Assumptions:
    """The defaults assume nothing."""

    # GEMMs run at this share of the peak whatever their shape, and other kernels take no time. 0 uses the pack.
    flat_efficiency: float = 0.0
    flat_attention_rate: float = 1.0  # As a share of those GEMMs' rate.
    recomputed_attention_passes: int = 1  # Under selective recomputation, in units of its forward pass.
    ideal_collectives: bool = False  # No latency, the links' whole bandwidth, and one phase after another.
    # Only the layers' weights and saved activations take memory, and the head's work is spread over all stages.
    layers_only: bool = False
    tp_in_bubble: bool = True  # Whether a pipeline that fills or drains waits for its layers' collectives.
    whole_heads: bool = True  # Whether TP must divide the heads and the MLP.
    uneven_stages: bool = True  # Whether the first and last stages may hold fewer layers.


class Preset(NamedTuple):
    """Defaults, each of which a setting given beside the preset replaces."""

    assumptions: Assumptions
    recipe: dict[str, Any]
    layout: dict[str, Any]  # What the search leaves alone.


_GPT_RECIPE = {"attention": "unfused", "dropout": True, "grad_reduce_in_bf16": True}

PRESETS = {
    "default": Preset(Assumptions(), {}, {}),
    # What we assume of Megatron-LM in Korthikanti et al. (arXiv 2205.05198) and Narayanan et al. (arXiv 2104.04473).
    "megatron-2022": Preset(Assumptions(), _GPT_RECIPE, {"zero_stage": 0}),
    "megatron-2021": Preset(
        Assumptions(),
        _GPT_RECIPE | {"overlap": (), "gradient_accumulation_fusion": False},
        {"zero_stage": 0, "sequence_parallel": False},
    ),
    # A reconstruction of the model in Wang et al. (arXiv 2307.12169); docs/training.md says how far to trust it.
    "rail-only-paper": Preset(
        Assumptions(
            flat_efficiency=0.7,
            flat_attention_rate=0.4,
            recomputed_attention_passes=3,  # As Korthikanti et al. count hardware FLOPs.
            ideal_collectives=True,
            layers_only=True,
            tp_in_bubble=False,
            whole_heads=False,
            uneven_stages=False,
        ),
        _GPT_RECIPE | {"overlap": (), "gpu_memory_utilization": 1.0},
        {"cp": 1, "zero_stage": 0, "recompute": "selective", "sequence_parallel": True},
    ),
}
