"""A GPU as a step sees it: its pack, and the numbers of its spec sheet that times follow."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxsim.costs import DerivedTerms, builtin_terms
from jaxsim.costs.median_pack import median_pack
from jaxsim.costs.pack import PACK_FAMILIES, GpuPack, SpecSheet, load_pack, spec_sheet
from jaxsim.specs import Gpu
from jaxsim.topology.link import Link, as_float

_PCIE_PACK = "l40s"  # For the collectives of a GPU without a spec sheet, whose link is taken as PCIe 4.0.


class _Constant:
    """Keeps a pack's weights on the host. Its networks then run in NumPy, and only the rooflines are traced."""

    def __init__(self, pack: GpuPack) -> None:
        self.pack = pack

    def __hash__(self) -> int:
        return id(self.pack)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and other.pack is self.pack


class Hardware(eqx.Module):
    """Build it with `hardware_of`. Every leaf can be differentiated."""

    gpu: Gpu = eqx.field(static=True)
    _source: _Constant = eqx.field(static=True)
    flops_per_s: dict[str, Float[Array, ""]]  # In bf16, and in fp8 and fp4 if the GPU has them.
    memory_bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=as_float)
    link: Link
    terms: DerivedTerms

    @property
    def source(self) -> GpuPack:
        """The pack as it was measured, perhaps on another GPU."""
        return self._source.pack

    @property
    def pack(self) -> GpuPack:
        """The pack, scaled to these numbers."""
        rates = self.memory_bandwidth_bytes_per_s, self.link.bandwidth_bytes_per_s, self.link.latency_s
        return self.source.scaled_to(SpecSheet(self.gpu.name, dict(self.flops_per_s), *rates, self.source.spec.family))


def hardware_of(gpu: Gpu, pack: GpuPack | None = None, terms: DerivedTerms | None = None) -> Hardware:
    """By default, with the built-in pack that `gpu` names or else the median of all, and the built-in terms."""
    name = gpu.pack or (gpu.name if gpu.name in PACK_FAMILIES else "")
    if gpu.has_spec_sheet:
        sheet = spec_sheet(gpu)
        pack = pack or (load_pack(name) if name else median_pack(sheet))
    else:
        pack = pack or load_pack(name or _PCIE_PACK)
        sheet = pack.spec
    return Hardware(
        gpu,
        _Constant(pack),
        {arithmetic: as_float(rate) for arithmetic, rate in sheet.flops_per_s.items()},
        as_float(sheet.hbm_bytes_per_s),
        Link(as_float(gpu.link_bandwidth_bytes_per_s), as_float(gpu.link_latency_s)),
        terms or builtin_terms(),
    )
