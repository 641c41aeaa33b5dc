"""Attention for one prefill chunk of `tokens` over `cached` tokens, alone on the GPU."""

import numpy as np
from jaxtyping import Array, Float

from jaxsim.costs.monotone import (
    Basis,
    Knots,
    MonotoneCost,
    Seconds,
    Sizes,
    join,
    knots_field,
    overshoot,
    products,
    ramps,
)


class PrefillAttention(MonotoneCost):
    """What both forms share. The first weight is the launch, which a step pays once for all its chunks."""

    token_knots: Knots = knots_field()

    @property
    def launch_s(self) -> Float[Array, ""]:
        return abs(self.weights[0])

    def _in_parts(self, tokens: Sizes, cached: Sizes) -> tuple[Basis, Sizes]:
        """Token ramps and context. A chunk longer than any measured costs as several that were, at their mean context.

        That keeps the quadratic growth of causal attention.
        """
        longest = self.token_knots[-1]
        mean_cached = cached + np.maximum(np.asarray(tokens) - longest, 0) / 2
        return ramps(tokens, self.token_knots) * overshoot(tokens, longest), mean_cached


class RampPrefill(PrefillAttention):
    """A sum of products of ramps in tokens and in cached tokens. The default."""

    cached_knots: Knots = knots_field()

    def _factors(self, tokens: Sizes, cached: Sizes) -> tuple[Basis, Basis]:
        by_tokens, cached = self._in_parts(tokens, cached)
        return by_tokens, ramps(cached, self.cached_knots, open_ended=True)

    def basis(self, *sizes: Sizes) -> Basis:
        return products(*self._factors(*sizes))

    def __call__(self, *sizes: Sizes) -> Seconds:
        # On a grid, the full basis would be megabytes of constants in the compiled program.
        by_tokens, by_cached = self._factors(*sizes)
        weights = abs(self.weights).reshape(len(self.token_knots), len(self.cached_knots))
        return (by_tokens @ weights * by_cached).sum(axis=-1)


class ReferencePrefill(PrefillAttention):
    """`base(q) + KV·(a + b·q)`, for q tokens over KV cached ones."""

    def basis(self, *sizes: Sizes) -> Basis:
        tokens, cached = sizes
        by_tokens, cached = self._in_parts(tokens, cached)
        slopes = join(by_tokens[..., :1], np.asarray(tokens)[..., None])
        return join(by_tokens, slopes * cached[..., None])
