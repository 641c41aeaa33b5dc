"""A GPU as a step sees it: its pack, and the numbers of its spec sheet that kernels follow."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxsim.costs import DerivedTerms, builtin_terms
from jaxsim.costs.chosen_pack import Constant, pack_of
from jaxsim.costs.numbers import as_float
from jaxsim.costs.pack import GpuPack, SpecSheet, spec_sheet
from jaxsim.module import Module
from jaxsim.specs import Gpu


class Hardware(Module):
    """Build it with `hardware_of`. Every leaf can be differentiated. Links are the fabric's."""

    gpu: Gpu = eqx.field(static=True)
    _source: Constant = eqx.field(static=True)  # So only the rooflines are traced.
    flops_per_s: dict[str, Float[Array, ""]]  # In bf16, and in fp8 and fp4 if the GPU has them.
    memory_bandwidth_bytes_per_s: Float[Array, ""] = eqx.field(converter=as_float)
    terms: DerivedTerms

    @property
    def source(self) -> GpuPack:
        """The pack as it was measured, perhaps on another GPU."""
        return self._source.pack

    @property
    def pack(self) -> GpuPack:
        """The pack, scaled to these numbers."""
        rates = self.memory_bandwidth_bytes_per_s, self.gpu.link_bandwidth_bytes_per_s, self.gpu.link_latency_s
        return self.source.scaled_to(SpecSheet(self.gpu.name, dict(self.flops_per_s), *rates, self.source.spec.family))


def hardware_of(gpu: Gpu, pack: GpuPack | None = None, terms: DerivedTerms | None = None) -> Hardware:
    """By default, with the built-in pack that `gpu` names or else the median of all, and the built-in terms."""
    pack = pack or pack_of(gpu)
    sheet = spec_sheet(gpu) if gpu.has_spec_sheet else pack.spec
    return Hardware(
        gpu,
        Constant(pack),
        {arithmetic: as_float(rate) for arithmetic, rate in sheet.flops_per_s.items()},
        as_float(sheet.hbm_bytes_per_s),
        terms or builtin_terms(),
    )
