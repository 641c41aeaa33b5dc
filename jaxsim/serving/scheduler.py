"""The settings of vLLM's scheduler, and what follows from them alone."""

from enum import IntEnum

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from jaxsim.costs.numbers import library
from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.serving.schedulers import Fcfs, SchedulingPolicy
from jaxsim.step.cost import LARGEST_GRAPH_TOKENS
from jaxsim.workload import Column

MAX_LIMIT = 2**31 - 1
MAX_NUM_SEQS = 16_384
MAX_BLOCK_SIZE = 1_024


class Failure(IntEnum):
    """Why a request was not served."""

    NONE = 0
    EMPTY = 1
    TOO_LONG = 2
    EXCEEDS_KV = 3
    INVALID_SETTINGS = 4  # Only under a transformation, where settings cannot be checked beforehand.

    @property
    def reason(self) -> str:
        return self.name.lower() if self else ""


class Scheduler(Module):
    """`vllm serve`'s flags, and how the model uses KV. Limits can sit on a `vmap` axis; a static field recompiles."""

    max_num_seqs: int | Int[Array, ""]
    max_num_batched_tokens: int | Int[Array, ""]
    num_gpu_blocks: int | Int[Array, ""]  # One of them is a placeholder.
    max_model_len: int | Int[Array, ""]
    long_prefill_token_threshold: int | Int[Array, ""] | None = None
    enable_chunked_prefill: bool | Bool[Array, ""] = True
    enforce_eager: bool | Bool[Array, ""] = False
    sliding_window: int | Int[Array, ""] = 0  # The model's, in tokens.
    sliding_layers: int | Int[Array, ""] = 0
    full_layers: int | Int[Array, ""] = 1
    block_size: int = eqx.field(static=True, default=16)
    enable_prefix_caching: bool = eqx.field(static=True, default=True)
    async_scheduling: bool = eqx.field(static=True, default=True)
    policy: SchedulingPolicy = eqx.field(static=True, default=Fcfs())

    def check(self) -> None:
        """Refuse settings that vLLM would not start with, as far as their values are known."""
        limits = (
            "max_num_seqs",
            "max_num_batched_tokens",
            "num_gpu_blocks",
            "max_model_len",
            "long_prefill_token_threshold",
        )
        for name in limits:
            value = getattr(self, name)
            if isinstance(value, int) and abs(value) > MAX_LIMIT:
                raise InputError(f"{name} is {value:,}; give a whole number from 1 to {MAX_LIMIT:,}.")
            if value is not None and not jnp.issubdtype(jnp.result_type(value), jnp.integer):
                raise InputError(f"{name} must be a whole number. It has no derivative, but it can be vmapped.")
        for holds, remedy in self.rules():
            if not isinstance(holds, Tracer) and not holds:
                raise InputError(remedy)

    def rules(self) -> list[tuple[bool | Bool[Array, ""], str]]:
        """What must hold for the engine to start, each with the remedy if it does not."""
        seqs, budget, threshold = self.max_num_seqs, self.max_num_batched_tokens, self.long_prefill_token_threshold
        return [
            ((seqs >= 1) & (seqs <= MAX_NUM_SEQS), f"max_num_seqs must be from 1 to {MAX_NUM_SEQS:,}."),
            (budget >= seqs, "max_num_batched_tokens must be at least max_num_seqs; raise one or lower the other."),
            (self.num_gpu_blocks >= 2, "The KV cache needs at least 2 blocks, since one is a placeholder."),
            (self.max_model_len >= 2, "max_model_len must be at least 2."),
            (1 <= self.block_size <= MAX_BLOCK_SIZE, f"block_size must be from 1 to {MAX_BLOCK_SIZE:,}."),
            (threshold is None or threshold >= 1, "long_prefill_token_threshold must be positive, or left off."),
            (
                self.enable_chunked_prefill | (budget >= self.max_model_len),
                "Without chunked prefill, max_num_batched_tokens must be at least max_model_len.",
            ),
        ]

    def failures(self, prompt_tokens: Int[Column, " n"], output_tokens: Int[Column, " n"]) -> Int[Array, " n"]:
        """The `Failure` of each request: those that could never finish are turned away when they are sent."""
        tokens = jnp.int64(prompt_tokens) + output_tokens
        causes = {
            Failure.EMPTY: (prompt_tokens < 1) | (output_tokens < 1),
            Failure.TOO_LONG: tokens > self.max_model_len,
            Failure.EXCEEDS_KV: self.blocks_for(tokens - 1) + self.window_blocks(tokens - 1) > self.usable_blocks(),
        }
        failure = jnp.zeros(tokens.shape, jnp.int8)
        for cause, applies in reversed(causes.items()):
            failure = jnp.where(applies, jnp.int8(cause), failure)
        return failure

    def usable_blocks(self) -> Int[Array, ""]:
        """The pool, in blocks of the full-attention layers alone. Without sliding layers, those are whole blocks."""
        return jnp.int64((self.num_gpu_blocks - 1) * (1 + self._sliding_per_full_layer()))

    def window_blocks(self, final_context: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """What a request's sliding layers hold at most, in the same unit. It is set aside at admission."""
        blocks = self.blocks_for(jnp.minimum(final_context, self.sliding_window + self.block_size))
        return jnp.ceil(blocks * self._sliding_per_full_layer() - 1e-9).astype(jnp.int64)

    def _sliding_per_full_layer(self) -> Float[Array, ""]:
        # Where every layer slides, a vanishing part of one stands for the full layers, so the unit still exists.
        return self.sliding_layers / jnp.maximum(self.full_layers, self.sliding_layers / 2**16)

    def full_blocks(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return lax.div(tokens, jnp.int64(self.block_size))

    def blocks_for(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return self.full_blocks(tokens + (self.block_size - 1))

    def padded_tokens(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """A step's tokens, rounded up to the next CUDA graph if one that large is captured."""
        return jnp.where(self.has_graph(tokens), _graph_tokens(tokens), tokens)

    def has_graph(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return _graph_tokens(tokens) <= self.largest_graph()

    def largest_graph(self) -> Int[Array, ""]:
        """Its tokens, or -1 without any."""
        numbers = library(self)
        largest = numbers.minimum(2 * self.max_num_seqs, self.max_num_batched_tokens)
        return numbers.where(self.enforce_eager, -1, numbers.minimum(largest, LARGEST_GRAPH_TOKENS))


def _graph_tokens(tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    spacing = jnp.where(tokens > 248, 16, jnp.where(tokens > 4, 8, jnp.where(tokens > 2, 4, 1)))
    return (tokens + spacing - 1) & -spacing
