"""A pack's collective as a table, so that message sizes can be traced and every GPU's has the same shape."""

import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim.costs.chosen_pack import Constant
from jaxsim.costs.pack import COLLECTIVES, GpuPack
from jaxsim.costs.pack.collective import ring_share
from jaxsim.module import Module
from jaxsim.topology.group import Values
from jaxsim.topology.link import as_float

# The built-in packs have their knots at powers of two, so the table holds them exactly.
_GPUS = 2.0 ** np.arange(25)
_BYTES = 2.0 ** np.arange(41)
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023  # Of a float64.


class HbCost(Module):
    """Latency and efficiency inside one HB domain, at each power of two and linear between."""

    hops_by_gpus: Float[Array, " gpus"] = eqx.field(converter=as_float)
    link_bytes_by_size: Float[Array, "gpus bytes"] = eqx.field(converter=as_float)

    def hops(self, gpus: Values) -> Values:
        """The least time, over the link's latency."""
        index, share = _octave(gpus, len(_GPUS))
        return _between(self.hops_by_gpus, index, share)

    def link_bytes(self, tensor_bytes: Values, gpus: Values) -> Values:
        """`tensor_bytes` over the efficiency at that size."""
        row, row_share = _octave(gpus, len(_GPUS))
        column, share = _octave(tensor_bytes, len(_BYTES))
        table, index = self.link_bytes_by_size.ravel(), row * len(_BYTES) + column
        fewer, more = _between(table, index, share), _between(table, index + len(_BYTES), share)
        return fewer + row_share * (more - fewer)


@functools.lru_cache(maxsize=64)
def tabulated(source: Constant) -> dict[str, HbCost]:
    """Each of a pack's collectives."""
    return {kind: _table(source.pack, kind) for kind in COLLECTIVES}


def _table(pack: GpuPack, kind: str) -> HbCost:
    gpus = np.maximum(_GPUS, 2)[:, None]  # One GPU sends nothing, so it has no efficiency of its own.
    # vLLM's own all-reduce gives way to NCCL's on many GPUs.
    few, many = (pack.collective(kind, int(count)) for count in (2, _GPUS[-1]))
    is_few = few.gpu_counts[-1] >= _GPUS
    link_bytes = np.where(is_few[:, None], few(_BYTES, gpus, 1.0, 0.0), many(_BYTES, gpus, 1.0, 0.0))
    hops = np.where(is_few, few.hops(_GPUS), many.hops(_GPUS))
    return HbCost(as_float(hops), as_float(link_bytes / ring_share(kind, gpus)))


def flat_cost(efficiency: float = 1.0) -> HbCost:
    """No latency, and one efficiency at every size."""
    return HbCost(as_float(0 * _GPUS), as_float(np.tile(_BYTES / efficiency, (len(_GPUS), 1))))


def _octave(value: Values, knots: int) -> tuple[Int[Array, "*#designs"], Values]:
    """The power of two below `value`, and how far it is to the next. Reading the exponent spares a log or a search."""
    exponent = lax.bitcast_convert_type(lax.stop_gradient(value), jnp.int64) >> _FRACTION_BITS
    index = jnp.clip(exponent - _EXPONENT_BIAS, 0, knots - 2)
    reciprocal = lax.bitcast_convert_type((_EXPONENT_BIAS - index) << _FRACTION_BITS, jnp.float64)
    return index, value * reciprocal - 1


def _between(table: Float[Array, " knots"], index: Int[Array, "*#designs"], share: Values) -> Values:
    table = jnp.asarray(table)
    low, high = (table.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False) for at in (index, index + 1))
    return low + share * (high - low)
