"""Which pack prices a GPU."""

from jaxsim.costs.median_pack import median_pack
from jaxsim.costs.pack import PACK_FAMILIES, GpuPack, load_pack, spec_sheet
from jaxsim.specs import Gpu

_PCIE_PACK = "l40s"  # For the collectives of a GPU without a spec sheet, whose link is taken as PCIe 4.0.


class Constant:
    """Keeps a pack's weights on the host, and makes it a key. Its networks then run in NumPy."""

    def __init__(self, pack: GpuPack) -> None:
        self.pack = pack

    def __hash__(self) -> int:
        return id(self.pack)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.pack is self.pack


def pack_of(gpu: Gpu) -> GpuPack:
    """The built-in pack that `gpu` names, or else the median of all. It is not yet scaled to the GPU."""
    if gpu.pack or gpu.name in PACK_FAMILIES:
        return load_pack(gpu.pack or gpu.name)
    return median_pack(spec_sheet(gpu)) if gpu.has_spec_sheet else load_pack(_PCIE_PACK)
