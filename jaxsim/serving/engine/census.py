"""What a cluster's steps were like, in a fixed amount of memory. Its derivative is computed from this."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim.event_loop import Machine, Memory, Part, Register
from jaxsim.serving.engine.batch_rows import BATCH_COLUMNS, row_of
from jaxsim.step import Batch

_OCTAVES = 16


class Steps(NamedTuple):
    """Sums over the steps of each size, weighted by the requests, running or waiting, that sat through them."""

    weight: Float[Array, " sizes"]
    batch: Float[Array, "sizes columns"]
    cached_tokens: Float[Array, ""]  # Before a typical chunk.


class Census(Part):
    chunks_s = Register(0.0)
    cached_token_s = Register(0.0)

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.sums = Memory(machine, jnp.zeros((_OCTAVES**2, 1 + BATCH_COLUMNS)))

    def add(self, middle: Batch, weight: Array) -> None:
        size = _octave(middle.prefill_tokens) * _OCTAVES + _octave(middle.decodes)
        self.sums[size] += weight * jnp.append(1.0, row_of(middle))

    def add_chunk(self, cached_tokens: Array, chunk_s: Array) -> None:
        self.chunks_s += chunk_s
        self.cached_token_s += cached_tokens * chunk_s

    def result(self) -> Steps:
        sums = self.sums.array
        return Steps(sums[:, 0], sums[:, 1:], jnp.where(self.chunks_s > 0, self.cached_token_s / self.chunks_s, 0.0))


def _octave(size: Array) -> Array:
    return jnp.minimum(64 - lax.clz(size), _OCTAVES - 1)
