"""What is trained and with which software: all that stays the same whatever the layout and the network."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from jaxsim.errors import InputError

TrainingPrecision = Literal["bf16", "fp8"]
AttentionKernel = Literal["flash", "unfused"]
# "tp-backward" is the part of "tp" that Megatron-LM always hides, behind the GEMMs of the weights' gradients.
Overlap = Literal["tp-backward", "tp", "cp", "ep", "pp", "dp"]

MAX_COUNT = 2**24  # Of GPUs, of sequences in a batch, and of tokens in a sequence.


def check_count(option: str, value: object, most: int = MAX_COUNT) -> None:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise InputError(f"{option} is {value!r}; give a whole number from 1 to {most:,}.")


def check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} {value} is not modelled. Choose from {', '.join(map(str, choices))}.")


def overlap_of(text: str) -> tuple[str, ...]:
    """From the flag's value: none, all, or names with commas between."""
    return {"none": (), "all": get_args(Overlap)}.get(text, tuple(text.split(",")))


@dataclass(frozen=True)
class Recipe:
    """Mixed-precision Adam in Megatron-LM."""

    global_batch_size: int  # Sequences in an iteration.
    seq_length: int
    precision: TrainingPrecision = "bf16"  # Of the layers' GEMMs.
    attention: AttentionKernel = "flash"  # An unfused kernel writes every score to memory, masked or not.
    dropout: bool = False
    overlap: tuple[Overlap, ...] = ("tp-backward",)
    grad_reduce_in_bf16: bool = False
    gradient_accumulation_fusion: bool = True
    gpu_memory_utilization: float = 0.9  # The rest is for libraries' buffers and fragmentation.

    def __post_init__(self) -> None:
        check_count("--global-batch-size", self.global_batch_size)
        check_count("--seq-length", self.seq_length)
        check_choice("--precision", self.precision, get_args(TrainingPrecision))
        check_choice("--attention", self.attention, get_args(AttentionKernel))
        object.__setattr__(self, "overlap", tuple(self.overlap))  # A list could not be hashed.
        for name in self.overlap:
            check_choice("--overlap", name, get_args(Overlap))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise InputError(
                f"--gpu-memory-utilization is {self.gpu_memory_utilization}; give a fraction above 0, up to 1."
            )

    @property
    def reduced_gradient_bytes(self) -> int:
        """Of one gradient on the network."""
        return 2 if self.grad_reduce_in_bf16 else 4
