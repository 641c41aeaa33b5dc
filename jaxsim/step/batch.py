"""What the cost of an engine step depends on."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Batch(NamedTuple):
    """One step's work. A context is the number of tokens already in the KV cache before the step."""

    decodes: Int[Array, "*steps"]
    context_sum: Int[Array, "*steps"]  # Over the decodes.
    context_max: Int[Array, "*steps"]  # Over the decodes; 0 without any.
    chunks: Int[Array, "*steps"]  # Requests that prefill in this step.
    prefill_tokens: Int[Array, "*steps"]  # Over the chunks.
    chunk_s: Float[Array, "*steps"]  # `StepCost.chunk_s`, summed over the chunks.
    padded_tokens: Int[Array, "*steps"]  # All tokens, rounded up to a CUDA graph's size.
    # Over the decodes, the least of context and sliding window. None counts as 0, and unlike 0 passes through `vmap`.
    window_sum: Int[Array, "*steps"] | None = None
    # The `padded_tokens` of all the ranks that share the experts. None is for an engine of one rank.
    group_tokens: Int[Array, "*steps"] | None = None
