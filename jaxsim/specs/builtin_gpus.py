"""Finding a GPU by name or path."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxsim.errors import InputError
from jaxsim.specs.gpu import NVLINK_LATENCY_S, PCIE_LATENCY_S, Gpu
from jaxsim.specs.gpu_sheet import read_sheet
from jaxsim.specs.names import suggest
from jaxsim.specs.units import GIB

_RESERVED_BYTES = GIB // 2  # About what `nvidia-smi` counts and PyTorch does not.


def _gpu(
    name: str,
    *,
    memory_gib: float,
    memory_gb_per_s: float,
    tflops: tuple[float, ...],  # Dense, in BF16 and then in FP8 and FP4 if it has them.
    link_gb_per_s: float,
    watts: float,
    l2_mib: int,
    pack: str,
    nic_gbit_per_s: float = 400,
    reserved_bytes: int = _RESERVED_BYTES,
    **others: Any,
) -> Gpu:
    bf16, fp8, fp4, *_ = (*tflops, 0, 0)
    gpu = Gpu(
        name,
        memory_bytes=round(memory_gib * GIB),
        link_bandwidth_bytes_per_s=link_gb_per_s * 1e9,
        memory_bandwidth_bytes_per_s=memory_gb_per_s * 1e9,
        bf16_flops_per_s=bf16 * 1e12,
        fp8_flops_per_s=fp8 * 1e12,
        fp4_flops_per_s=fp4 * 1e12,
        nic_bandwidth_bytes_per_s=nic_gbit_per_s * 1e9 / 8,
        power_w=float(watts),
        l2_cache_bytes=l2_mib * 2**20,
        pack=pack,
        reserved_bytes=reserved_bytes,
        **others,
    )
    return replace(gpu, link_latency_s=PCIE_LATENCY_S if gpu.is_on_pcie else NVLINK_LATENCY_S)


_A100: dict[str, Any] = {"memory_gib": 80, "memory_gb_per_s": 2039, "tflops": (312,), "watts": 400, "l2_mib": 40}
_HOPPER: dict[str, Any] = {"tflops": (989, 1978), "watts": 700, "l2_mib": 50}
_BLACKWELL: dict[str, Any] = {"link_gb_per_s": 900, "l2_mib": 126}
_RTX_PRO: dict[str, Any] = {"memory_gib": 95.6, "tflops": (468, 936, 1872), "link_gb_per_s": 64, "watts": 600}
_GPUS = (
    _gpu("a100", **_A100, link_gb_per_s=300, nic_gbit_per_s=200, pack="a100"),
    _gpu("a800", **_A100, link_gb_per_s=200, nic_gbit_per_s=200, pack="a100"),
    _gpu(
        "b200", **_BLACKWELL, memory_gib=180, memory_gb_per_s=7700, tflops=(2250, 4500, 9000), watts=1000, pack="b200"
    ),
    _gpu(
        "gb200",
        **_BLACKWELL,
        memory_gib=185,
        memory_gb_per_s=8000,
        tflops=(2500, 5000, 10000),
        watts=1200,
        nic_gbit_per_s=800,
        hb_domain_size=72,
        gpus_per_host=4,
        pack="gb200",
    ),
    _gpu("h100", **_HOPPER, memory_gib=79.6, memory_gb_per_s=3350, link_gb_per_s=450, pack="h100"),
    _gpu(
        "h20",
        memory_gib=96,
        memory_gb_per_s=4000,
        tflops=(148, 296),
        link_gb_per_s=450,
        watts=400,
        l2_mib=60,
        pack="h200",
    ),
    # The memory of the H200 and of the RTX 4090 is PyTorch's figure already.
    _gpu("h200", **_HOPPER, memory_gib=139.8, reserved_bytes=0, memory_gb_per_s=4800, link_gb_per_s=450, pack="h200"),
    _gpu("h800", **_HOPPER, memory_gib=79.6, memory_gb_per_s=3350, link_gb_per_s=200, pack="h100"),
    _gpu(
        "l40s",
        memory_gib=45,
        memory_gb_per_s=864,
        tflops=(362, 724),
        link_gb_per_s=32,
        watts=350,
        l2_mib=96,
        pack="l40s",
    ),
    _gpu(
        "rtx4090",
        memory_gib=25_250_627_584 / GIB,
        reserved_bytes=0,
        memory_gb_per_s=1008,
        tflops=(165, 330),
        link_gb_per_s=32,
        watts=450,
        l2_mib=72,
        pack="",
    ),
    _gpu("rtxpro6000", **_RTX_PRO, memory_gb_per_s=1597, l2_mib=128, pack="rtxpro6000"),  # The Server Edition.
    _gpu("rtxpro6000-workstation", **_RTX_PRO, memory_gb_per_s=1792, l2_mib=128, pack="rtxpro6000"),
)
BUILTIN_GPUS = {gpu.name: gpu for gpu in _GPUS}


def load_gpu(name_or_path: str | Path) -> Gpu:
    """A spec sheet in a `.toml` file, or a built-in GPU. Case, separators, `_sxm` and `_server` are ignored."""
    name = str(name_or_path)
    if name.lower().endswith(".toml"):
        return read_sheet(Path(name))
    key = _letters_and_digits(name).removesuffix("sxm").removesuffix("server")
    if gpu := next((gpu for gpu in _GPUS if _letters_and_digits(gpu.name) == key), None):
        return gpu
    raise InputError(f"Unknown GPU {name!r}. {suggest(name, BUILTIN_GPUS)} A .toml spec sheet describes any other.")


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
