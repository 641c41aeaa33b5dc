"""Attention in all of a model's layers, from measured kernels, the pack and the derived terms."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxsim.costs.derived import Decodes, SeparateMixed, UnequalDecodes, UnpackedMixed
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.numbers import as_float, library
from jaxsim.costs.pack import AttentionShape, GpuPack, MlaShape
from jaxsim.step.shard import Shard

# Sizes that fill a GPU, at which its rates are read off. Profiles reach them.
_FULL_CHUNK, _LONG_CONTEXT, _MANY_DECODES = 2048, 8192, 256


class _PackPrefill(NamedTuple):
    pack: GpuPack
    shape: AttentionShape | MlaShape

    def __call__(self, tokens: Sizes, cached: Sizes) -> Seconds:
        return self.pack.prefill_s(self.shape, tokens, cached)

    @property
    def launch_s(self) -> Float[Array, ""]:
        return self.pack.prefill_s(self.shape, 0)


class _PackDecodes(NamedTuple):
    pack: GpuPack
    shape: AttentionShape | MlaShape

    def coefficients(self, decodes: Sizes) -> Float[Array, "*rows 3"]:
        return self.pack.decode_coefficients(self.shape, decodes)


class Attention:
    """Seconds for all layers, before any `Calibration`."""

    def __init__(self, shard: Shard) -> None:
        model, measured, pack = shard.model, shard.kernels.attention, shard.hardware.pack
        shape, windowed = shard.attention_shape(), shard.attention_shape(model.sliding_window)
        prefill = measured.prefill or _PackPrefill(pack, shape)
        self._model, self._full_layers = model, model.layers - model.sliding_layers
        self._prefills: list[tuple[int, Any]] = [(self._full_layers, prefill)]
        if model.sliding_layers:
            self._prefills.append((model.sliding_layers, _PackPrefill(pack, windowed)))
        self._windowed = _PackDecodes(pack, windowed)

        self._decode: Decodes = measured.decode or _PackDecodes(pack, shape)
        self._mixed: Any = measured.mixed or SeparateMixed(self._decode)
        if shard.runs_flash_attention_2 and isinstance(shape, AttentionShape):
            if measured.mixed is None:
                rates = _pair_s(prefill), _read_s(self._decode)
                self._mixed = UnpackedMixed(shape, *rates, shard.hardware.gpu.l2_cache_bytes, shard.hardware.terms)
            if measured.decode is None:
                self._decode = UnequalDecodes(self._decode, shape.kv_heads, shard.hardware.terms)

    @property
    def launch_s(self) -> Float[Array, ""]:
        """What the chunks of a step share."""
        return as_float(sum(layers * prefill.launch_s for layers, prefill in self._prefills))

    def prefill_s(self, tokens: Sizes, cached: Sizes) -> Seconds:
        """One chunk, with the launch."""
        return as_float(sum(layers * prefill(tokens, cached) for layers, prefill in self._prefills))

    def by_decodes(self, decodes: Sizes) -> Float[Array, "*rows entries"]:
        """The sliding layers' constant and factor of `window_sum`, then the others' decode and mixed coefficients."""
        full = [self._full_layers * part.coefficients(decodes) for part in (self._decode, self._mixed)]
        sliding: Any = np.zeros((*decodes.shape, 2))
        if self._model.sliding_layers:
            # The longest context is taken to fill the window, which keeps a step affine in it.
            folded = np.array([[1, 0], [0, 1], [self._model.sliding_window, 0]])
            sliding = self._model.sliding_layers * self._windowed.coefficients(decodes) @ folded
        return library(sliding, full).concatenate([sliding, *full], axis=-1)

    def by_prefill_tokens(self, tokens: Sizes) -> Float[Array, "*rows 2"]:
        """In a mixed step: seconds for each decode, and the share of the prefill's time."""
        return self._mixed.chunk_coefficients(tokens) * np.array([self._full_layers, 1])


def _pair_s(prefill: Any) -> Float[Array, ""]:
    shorter_s, longer_s = prefill(np.array(_FULL_CHUNK), np.array([1, 2]) * _LONG_CONTEXT)
    return (longer_s - shorter_s) / (_FULL_CHUNK * _LONG_CONTEXT)


def _read_s(decode: Decodes) -> Float[Array, ""]:
    return decode.coefficients(np.array(_MANY_DECODES)) @ np.array([0, 1, 1 / _MANY_DECODES])
