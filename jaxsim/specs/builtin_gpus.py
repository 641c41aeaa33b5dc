"""Finding a GPU by name or path."""

from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.specs.gpu import NVLINK_LATENCY_S, PCIE_LATENCY_S, Gpu
from jaxsim.specs.gpu_sheet import read_sheet
from jaxsim.specs.names import suggest
from jaxsim.specs.units import GIB

_SHEETS = {
    # GiB, link GB/s and latency, memory GB/s, TFLOP/s in BF16, FP8 and FP4, HB domain, NIC Gb/s, watts, L2 MiB, pack.
    "a100": (80, 300, NVLINK_LATENCY_S, 2039, 312, 0, 0, 8, 200, 400, 40, "a100"),
    "a800": (80, 200, NVLINK_LATENCY_S, 2039, 312, 0, 0, 8, 200, 400, 40, "a100"),
    "b200": (180, 900, NVLINK_LATENCY_S, 7700, 2250, 4500, 9000, 8, 800, 1000, 126, "b200"),
    "gb200": (185, 900, NVLINK_LATENCY_S, 8000, 2500, 5000, 10000, 72, 800, 1200, 126, "gb200"),
    "h100": (80, 450, NVLINK_LATENCY_S, 3350, 989, 1978, 0, 8, 400, 700, 50, "h100"),
    "h20": (96, 450, NVLINK_LATENCY_S, 4000, 148, 296, 0, 8, 400, 400, 60, "h200"),
    "h200": (141, 450, NVLINK_LATENCY_S, 4800, 989, 1978, 0, 8, 400, 700, 50, "h200"),
    "h800": (80, 200, NVLINK_LATENCY_S, 3350, 989, 1978, 0, 8, 400, 700, 50, "h100"),
    "l40s": (45, 32, PCIE_LATENCY_S, 864, 362, 724, 0, 8, 400, 350, 96, "l40s"),
    "rtx4090": (25_250_627_584 / GIB, 32, PCIE_LATENCY_S, 1008, 165, 330, 0, 8, 400, 450, 72, ""),
    "rtxpro6000": (95.6, 64, PCIE_LATENCY_S, 1792, 468, 936, 1872, 8, 400, 600, 128, "rtxpro6000"),
}
BUILTIN_GPUS = {
    name: Gpu(
        name,
        round(gib * GIB),
        link * 1e9,
        latency_s,
        memory * 1e9,
        bf16 * 1e12,
        fp8 * 1e12,
        fp4 * 1e12,
        domain,
        nic * 1e9 / 8,
        float(watts),
        l2 * 2**20,
        pack,
    )
    for name, (gib, link, latency_s, memory, bf16, fp8, fp4, domain, nic, watts, l2, pack) in _SHEETS.items()
}


def load_gpu(name_or_path: str | Path) -> Gpu:
    """A spec sheet in a `.toml` file, or a built-in GPU. Case, separators, `_sxm` and `_server` are ignored."""
    name = str(name_or_path)
    if name.lower().endswith(".toml"):
        return read_sheet(Path(name))
    key = "".join(filter(str.isalnum, name.lower())).removesuffix("sxm").removesuffix("server")
    if key not in BUILTIN_GPUS:
        raise InputError(f"Unknown GPU {name!r}. {suggest(name, BUILTIN_GPUS)} A .toml spec sheet describes any other.")
    return BUILTIN_GPUS[key]
