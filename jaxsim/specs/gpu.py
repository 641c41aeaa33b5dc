"""A GPU's spec sheet, and the limits that vLLM chooses on it."""

import math
from dataclasses import dataclass

from jaxsim.errors import InputError
from jaxsim.specs.units import GIB

# Per hop. Vendors publish no latencies, so these are assumptions.
NVLINK_LATENCY_S = 2e-6
PCIE_LATENCY_S = 5e-6
FASTEST_PCIE_BYTES_PER_S = 128e9  # Generation 6, with 16 lanes.


@dataclass(frozen=True)
class Gpu:
    """One GPU. The link, per GPU and one way, joins it to the others of its HB domain; PCIe 4.0 x16 unless given.

    FLOP/s are dense, and 0 at a precision that the GPU lacks. A GPU known only by a whole profile needs just its
    name and memory.
    """

    name: str
    memory_bytes: int
    link_bandwidth_bytes_per_s: float = 32e9
    link_latency_s: float = PCIE_LATENCY_S
    memory_bandwidth_bytes_per_s: float = 0.0
    bf16_flops_per_s: float = 0.0
    fp8_flops_per_s: float = 0.0
    fp4_flops_per_s: float = 0.0
    hb_domain_size: int = 8
    nic_bandwidth_bytes_per_s: float = 50e9
    power_w: float = 0.0
    l2_cache_bytes: int = 2**26
    pack: str = ""  # The built-in pack whose kernels it runs, scaled to this sheet. By default, the median of all.
    reserved_bytes: int = 0  # Of the memory, what the driver keeps. PyTorch, and so vLLM, sees only the rest.
    gpus_per_host: int = 8

    def __post_init__(self) -> None:
        positive = ("memory_bytes", "link_bandwidth_bytes_per_s", "hb_domain_size", "nic_bandwidth_bytes_per_s")
        for name, value in vars(self).items():
            if name not in ("name", "pack") and not (0 < value < math.inf or (value == 0 and name not in positive)):
                least = "above" if name in positive else "of at least"
                raise InputError(f"GPU {self.name}: {name} is {value}; give a finite number {least} 0.")

    @property
    def is_on_pcie(self) -> bool:
        return self.link_bandwidth_bytes_per_s <= FASTEST_PCIE_BYTES_PER_S

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes - self.reserved_bytes

    @property
    def has_spec_sheet(self) -> bool:
        """Whether a pack can be scaled to it."""
        return self.bf16_flops_per_s > 0 and self.memory_bandwidth_bytes_per_s > 0


def default_limits(gpu: Gpu) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, as `vllm serve` 0.19 sets them on this GPU."""
    is_large = gpu.memory_bytes >= 70 * GIB and "a100" not in gpu.name.lower()
    return (8192, 1024) if is_large else (2048, 256)
