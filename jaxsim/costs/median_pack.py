"""A stand-in for a GPU whose family has no pack."""

import functools
from collections.abc import Callable, Collection

from jaxtyping import ArrayLike

from jaxsim.costs.numbers import library, stack
from jaxsim.costs.pack import PACK_FAMILIES, AttentionShape, GpuPack, MlaShape, SpecSheet, load_pack, nearest_pack
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Times


class MedianPack(GpuPack):
    """Each operator takes the median of its times in `members`, all scaled to `spec`.

    Every family has some kernel that is several times slower than elsewhere, and the median leaves those out. It keeps
    times monotone and above the roofline. The inherited fields are the nearest member's.
    """

    members: tuple[GpuPack, ...]

    def time_s(self, operator: str, shape: Shape, *sizes: ArrayLike) -> Times:
        return self._median(lambda pack: pack.time_s(operator, shape, *sizes))

    def decode_coefficients(self, shape: AttentionShape | MlaShape, decodes: ArrayLike) -> Times:
        return self._median(lambda pack: pack.decode_coefficients(shape, decodes))

    def collective_s(self, kind: str, tensor_bytes: ArrayLike, gpus: int) -> Times:
        return self._median(lambda pack: pack.collective_s(kind, tensor_bytes, gpus))

    def _median(self, times_s: Callable[[GpuPack], Times]) -> Times:
        each_s = stack([times_s(member.scaled_to(self.spec)) for member in self.members])
        return library(each_s).median(each_s, axis=0)


def median_pack(spec: SpecSheet, excluding: Collection[str] = ()) -> MedianPack:
    """Of the built-in packs outside the families in `excluding`, not yet scaled to `spec`."""
    names = tuple(name for name, family in PACK_FAMILIES.items() if family not in excluding)
    return _median_pack(nearest_pack(spec, excluding).spec.name, names)


@functools.cache
def _median_pack(nearest: str, names: tuple[str, ...]) -> MedianPack:
    return MedianPack(**vars(load_pack(nearest)), members=tuple(map(load_pack, names)))
