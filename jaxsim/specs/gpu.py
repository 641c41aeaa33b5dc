"""GPUs: their memory, their links, and the limits that vLLM chooses on them."""

from dataclasses import dataclass

from jaxsim.errors import InputError
from jaxsim.specs.names import suggest
from jaxsim.specs.units import GIB

# Per hop. Vendors publish no latencies, so these are assumptions.
_NVLINK_LATENCY_S = 2e-6
_PCIE_LATENCY_S = 5e-6


@dataclass(frozen=True)
class Gpu:
    """One GPU. The link, per GPU and one way, joins it to the others in its server; PCIe 4.0 x16 unless given."""

    name: str
    memory_bytes: int
    link_bandwidth_bytes_per_s: float = 32e9
    link_latency_s: float = _PCIE_LATENCY_S

    def __post_init__(self) -> None:
        if not (self.memory_bytes > 0 and self.link_bandwidth_bytes_per_s > 0 and self.link_latency_s >= 0):
            raise InputError(f"GPU {self.name} needs positive memory and bandwidth, and a latency of at least 0.")


_GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 80 * GIB, 300e9, _NVLINK_LATENCY_S),
        Gpu("b200", 180 * GIB, 900e9, _NVLINK_LATENCY_S),
        Gpu("gb200", 185 * GIB, 900e9, _NVLINK_LATENCY_S),
        Gpu("h100", 80 * GIB, 450e9, _NVLINK_LATENCY_S),
        Gpu("h200", 141 * GIB, 450e9, _NVLINK_LATENCY_S),
        Gpu("l40s", 45 * GIB),
        Gpu("rtx4090", 25_250_627_584),
        Gpu("rtxpro6000", round(95.6 * GIB), 64e9),
    )
}


def load_gpu(name: str) -> Gpu:
    """A built-in GPU. Case, separators and the endings `_sxm` and `_server` are ignored."""
    key = "".join(filter(str.isalnum, name.lower())).removesuffix("sxm").removesuffix("server")
    if key not in _GPUS:
        raise InputError(f"Unknown GPU {name!r}. {suggest(name, _GPUS)}")
    return _GPUS[key]


def default_limits(gpu: Gpu) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, as `vllm serve` 0.19 sets them on this GPU."""
    is_large = gpu.memory_bytes >= 70 * GIB and "a100" not in gpu.name.lower()
    return (8192, 1024) if is_large else (2048, 256)
