"""The training settings that do not depend on the layout or the network, and their presets."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxsim.errors import InputError
from jaxsim.settings.training import RecipeConfig

_PRECISIONS = ("bf16", "fp8")
_ATTENTION_KERNELS = ("flash", "unfused")
Overlap = Literal["tp-backward", "tp", "cp", "ep", "pp", "dp"]

MAX_COUNT = 2**24  # Of GPUs, of sequences in a batch, and of tokens in a sequence.


def check_count(option: str, value: object, most: int = MAX_COUNT) -> None:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise InputError(f"{option} is {value!r}; give a whole number from 1 to {most:,}.")


def check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} {value} is not modelled. Choose from {', '.join(map(str, choices))}.")


def _parsed_overlap(text: str) -> tuple[str, ...]:
    """Parse the value of `--overlap`: none, all, or names with commas between."""
    if text == "none":
        return ()
    return get_args(Overlap) if text == "all" else tuple(text.split(","))


@dataclass(frozen=True)
class Recipe(RecipeConfig):
    """How a model is trained, with mixed-precision Adam in Megatron-LM.

    Its fields are described in `help(jaxsim.train)`. `overlap` is kept as a tuple of names.
    """

    def __post_init__(self) -> None:
        check_count("--global-batch-size", self.global_batch_size)
        check_count("--seq-length", self.seq_length)
        check_choice("--precision", self.precision, _PRECISIONS)
        check_choice("--attention", self.attention, _ATTENTION_KERNELS)
        overlap = _parsed_overlap(self.overlap) if isinstance(self.overlap, str) else tuple(self.overlap)
        object.__setattr__(self, "overlap", overlap)
        for name in self.overlap:
            check_choice("--overlap", name, get_args(Overlap))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise InputError(
                f"--gpu-memory-utilization is {self.gpu_memory_utilization}; give a fraction above 0, up to 1."
            )

    @property
    def reduced_gradient_bytes(self) -> int:
        """The size of one gradient on the network."""
        return 2 if self.grad_reduce_in_bf16 else 4


@dataclass(frozen=True)
class Assumptions:
    """Simplifications that a preset can switch on, to reproduce an analytical model. The defaults make none.

    Attributes:
        flat_efficiency: If above 0, GEMMs run at this share of the peak whatever their shape, and other kernels take
            no time. The default, 0, takes kernel times from the GPU's pack.
        flat_attention_rate: Attention's rate, as a share of those GEMMs'. Default 1.
        recomputed_attention_passes: What selective recomputation costs, in attention's forward passes. Default 1.
        ideal_collectives: Collectives have no latency, use the whole bandwidth, and run their phases in turn.
            Default False.
        layers_only: Only the layers' weights and saved activations take memory, and the head's work is spread over
            all stages. Default False.
        tp_in_bubble: A pipeline that fills or drains waits for its layers' collectives. Default True.
        whole_heads: TP must divide the heads and the MLP. Default True.
        uneven_stages: The first and last stages may hold fewer layers. Default True.
    """

    flat_efficiency: float = 0.0
    flat_attention_rate: float = 1.0
    recomputed_attention_passes: int = 1
    ideal_collectives: bool = False
    layers_only: bool = False
    tp_in_bubble: bool = True
    whole_heads: bool = True
    uneven_stages: bool = True


class Preset(NamedTuple):
    """A named set of defaults. A setting given beside the preset replaces its default."""

    recipe: dict[str, Any]  # Fields of `Recipe`.
    layout: dict[str, Any]  # Fields of `Layout`, which the search then leaves alone.
    assumptions: Assumptions = Assumptions()


_GPT_RECIPE = {"attention": "unfused", "dropout": True, "grad_reduce_in_bf16": True}

PRESETS = {
    "default": Preset(recipe={}, layout={}),
    # What we assume of Megatron-LM in Korthikanti et al. (arXiv 2205.05198) and Narayanan et al. (arXiv 2104.04473).
    "megatron-2022": Preset(recipe=_GPT_RECIPE, layout={"zero_stage": 0}),
    "megatron-2021": Preset(
        recipe=_GPT_RECIPE | {"overlap": (), "gradient_accumulation_fusion": False},
        layout={"zero_stage": 0, "sequence_parallel": False},
    ),
    # A reconstruction of the model in Wang et al. (arXiv 2307.12169); docs/training.md says how far to trust it.
    "rail-only-paper": Preset(
        recipe=_GPT_RECIPE | {"overlap": (), "gpu_memory_utilization": 1.0},
        layout={"cp": 1, "zero_stage": 0, "recompute": "selective", "sequence_parallel": True},
        assumptions=Assumptions(
            flat_efficiency=0.7,
            flat_attention_rate=0.4,
            recomputed_attention_passes=3,  # As Korthikanti et al. count hardware FLOPs.
            ideal_collectives=True,
            layers_only=True,
            tp_in_bubble=False,
            whole_heads=False,
            uneven_stages=False,
        ),
    ),
}
