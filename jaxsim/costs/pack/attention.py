"""Attention, without its projections: grouped-query and multi-head latent (MLA)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxsim.costs.monotone import Basis, Sizes, join
from jaxsim.costs.pack.shape import Shape
from jaxsim.costs.pack.work import Work, stretches, terms
from jaxsim.specs.precision import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, Precision

_TILE_QUERIES = 128  # A shorter chunk still multiplies a whole tile of queries by every cached key.
_KEY_KNOTS = (0, 16, 64, 128, 256, 512, 1024, 2048, 4096)
_SEQUENCE_KNOTS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_SPLIT_KNOTS = (32, 64, 128, 256, 512)
_NO_WINDOW = 2.0**40


class _Unit(NamedTuple):
    """The work of one layer for one token, or for one query and one key."""

    kv_bytes: Any
    activation_bytes: Any
    prefill_pair_flops: Any
    decode_pair_flops: Any
    expansion_flops: Any = 0  # To turn a cached token into keys and values.
    window: Any = _NO_WINDOW


@dataclass(frozen=True)
class AttentionShape(Shape):
    """The heads on one GPU. A `window` of 0 is full attention."""

    heads: int
    kv_heads: int
    head_size: int
    kv_precision: Precision = "bf16"
    window: int = 0

    may_be_zero = ("window",)

    @property
    def kernel_precision(self) -> Precision:
        return self.kv_precision

    def features(self) -> Basis:
        group = np.divide(self.heads, self.kv_heads)
        narrowness = np.where(self.window, 2**14 / np.clip(self.window, 1, 2**14), 1)
        # Kernels pad heads and groups to powers of 2, and some split a context only if its heads are grouped.
        sizes = np.log2(terms(self.heads, self.kv_heads, group, self.head_size, narrowness, 1 + np.sign(self.window)))
        return join(sizes, -sizes[..., 2:4] % 1, terms(group == 1))

    def unit(self) -> _Unit:
        width = np.multiply(self.heads, self.head_size, dtype=float)
        kv_bytes = 2.0 * self.kv_heads * self.head_size * BYTES_PER_WEIGHT[self.kv_precision]
        window = np.where(self.window, self.window, _NO_WINDOW)
        return _Unit(kv_bytes, 2 * width * BYTES_PER_ELEMENT, 4 * width, 4 * width, window=window)


@dataclass(frozen=True)
class MlaShape(Shape):
    """The heads on one GPU, with DeepSeek-V3's sizes unless given.

    The times cover all of the block but its three outer GEMMs: the fused down-projection of queries and KV, the
    queries' up-projection, and the output projection. So they include its norms, RoPE and KV up-projection.
    """

    heads: int
    kv_precision: Precision = "bf16"
    weight_precision: Precision = "bf16"
    latent_size: int = 512
    rope_size: int = 64
    nope_size: int = 128
    value_size: int = 128

    @property
    def kernel_precision(self) -> Precision:
        return self.kv_precision

    def features(self) -> Basis:
        weight_bytes = BYTES_PER_WEIGHT[self.weight_precision]
        return terms(np.log2(self.heads), weight_bytes < 2, weight_bytes < 1)

    def unit(self) -> _Unit:
        cached_size, head_size = self.latent_size + self.rope_size, self.nope_size + self.rope_size + self.value_size
        return _Unit(
            kv_bytes=cached_size * BYTES_PER_WEIGHT[self.kv_precision],
            activation_bytes=4.0 * (self.heads * head_size + cached_size) * BYTES_PER_ELEMENT,
            prefill_pair_flops=2.0 * self.heads * head_size,
            decode_pair_flops=2.0 * self.heads * (cached_size + self.latent_size),
            expansion_flops=2.0 * self.heads * self.latent_size * (self.nope_size + self.value_size),
        )


def _pairs(tokens: Sizes, cached: Sizes, window: Any) -> Sizes:
    """The keys that a chunk's queries see between them, if none sees more than `window`."""
    inside = np.clip(window - cached, 0, tokens)
    return inside * (cached + inside / 2) + (tokens - inside) * window


def prefill_work(shape: AttentionShape | MlaShape, tokens: Sizes, cached: Sizes, chunks: Sizes) -> Work:
    """Equal chunks. Profiles have no cached tokens, so those only add to terms that long chunks measure."""
    unit = shape.unit()
    cached = np.minimum(cached, unit.window) * (tokens > 0)
    keys = np.minimum(cached + tokens, unit.window)
    padding = np.maximum(_TILE_QUERIES - tokens, 0) * cached
    pair_flops = chunks * unit.prefill_pair_flops
    flops = pair_flops * (_pairs(tokens, cached, unit.window) + padding)
    expansion_flops = chunks * unit.expansion_flops * (cached + tokens)
    near_pairs = [_pairs(tokens, cached, np.minimum(unit.window, reach)) for reach in (128, 512, 2048)]
    tile_starts = [tokens > knot for knot in (0, 1, 16, 32, 64, 128)]
    cached_bytes = chunks * cached * unit.kv_bytes
    token_bytes = unit.activation_bytes + unit.kv_bytes
    return Work(
        launch_s=terms(
            1e-5,
            *(1e-6 * start for start in tile_starts[1:]),
            *(3e-9 * part for part in stretches(keys, (0, 64, 256))[:-1]),
            *(3e-8 * part for part in stretches(chunks, _SEQUENCE_KNOTS[1::2])),
        ),
        # The last tile of queries walks all its keys, on one multiprocessor.
        serial_s=terms(1e-6, 3e-11 * keys * unit.prefill_pair_flops / shape.heads, 1e-11 * chunks * token_bytes),
        bytes=terms(
            cached_bytes,
            *(0.5 * token_bytes * part for part in stretches(chunks * tokens, (0, 256, 2048, 16384))),
        ),
        flops=terms(
            flops + expansion_flops,
            0.4 * flops,
            0.4 * expansion_flops,
            *(0.1 * pair_flops * pairs for pairs in near_pairs),
            *(0.05 * pair_flops * _TILE_QUERIES**2 * start for start in tile_starts),
            *(0.5 * pair_flops * _TILE_QUERIES * part for part in stretches(tokens, _KEY_KNOTS[::2])),
        ),
    )


def decode_work(
    shape: AttentionShape | MlaShape, decodes: Sizes, context_sum: Sizes, context_max: Sizes, *, as_line: bool = False
) -> Work:
    """`as_line` gives what the time tends to at long contexts, which is affine in both of them."""
    unit = shape.unit()
    kv_bytes, flops = context_sum * unit.kv_bytes, context_sum * unit.decode_pair_flops
    decode_s = 2e-8 + unit.activation_bytes * 5e-12
    by_decodes = [decode_s * part for part in stretches(decodes, _SEQUENCE_KNOTS[1:])]
    # Past one tile of keys the kernel splits a context over the GPU, and launches another to combine the parts.
    splits = [1 if as_line else np.clip(context_max / knot - 1, 0, 1) for knot in _SPLIT_KNOTS]
    return Work(
        launch_s=terms(
            1e-5,
            *(0.5 * part_s for part_s in by_decodes),
            *(part_s * split for split in splits for part_s in (5e-7, 0.1 * decode_s * np.minimum(decodes, 16))),
            *(1e-10 * context_max * (decodes > knot) for knot in _SEQUENCE_KNOTS[:-2]),
        ),
        serial_s=terms(1e-7, *by_decodes[3:]) * (not as_line),  # A tile for each decode, however short its context.
        bytes=terms(kv_bytes, 0.1 * kv_bytes),
        flops=terms(flops, 3 * flops),
    )
