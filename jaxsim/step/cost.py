"""The duration of one step, from a few table lookups. This is what the engine's loop runs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.costs.attention import context_terms
from jaxsim.module import Module
from jaxsim.step.grid import Grid, row
from jaxsim.step.parts import Size

TOKENS = Grid(bits=6, top=2**14)  # Resolves every 16-token stair up to 2,048.
GROUP_TOKENS = Grid(bits=4, top=2**20)
SEQUENCES = Grid(bits=4, top=2**10)
DOUBLINGS = Grid(bits=0, top=2**14)  # Exact for decode and mixed attention, whose knots are powers of 2.
CHUNK_TOKENS = Grid(bits=4, top=2**16, finest_bits=4)  # Any coarser, and the table adds to the fit's error.
CHUNK_CACHED = Grid(bits=0, top=2**14, finest_bits=4)
GRIDS: dict[Size, Grid] = {"tokens": TOKENS, "group_tokens": GROUP_TOKENS, "sequences": SEQUENCES}
LARGEST_GRAPH_TOKENS = 512
# The benchmarks show the host's launches in every prefill, the shortest of which has so many tokens. They show nothing
# of a step up at the largest CUDA graph, so below this the host's time is taken to grow evenly from none.
HOST_BOUND_TOKENS = 800

_Size = Int[ArrayLike, ""]
_Stored = Any  # In NumPy while the tables are built on the host, and then in JAX.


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


class StepCost(Module):
    """Tables that give a step's time for the whole model. Their shapes are the same for any model, GPU and split."""

    by_tokens: Float[_Stored, "token_cells 2"]  # Dense layers, their exchanges, and one rank's experts.
    by_group_tokens: Float[_Stored, "group_cells 2"]  # The experts that several ranks share, and the gathers for them.
    by_sequences: Float[_Stored, "sequence_cells 2"]  # The head, the gather of its logits, and the host's time.
    by_decodes: Float[_Stored, "doublings entries"]  # The coefficients of sliding, decode and mixed attention.
    by_prefill_tokens: Float[_Stored, "doublings 4"]  # Mixed attention's `chunk_coefficients`.
    by_chunk: Float[_Stored, "chunk_cells 4"]  # Bilinear in tokens and cached tokens.
    prefill_launch_s: Float[_Stored, ""]
    uneven_by_tokens: Float[_Stored, "token_cells 4"]  # Of `by_tokens` in a pipeline: the experts' part, and the sends.
    by_stage: Float[_Stored, "most_stages 2"]  # Its share of all layers, and of those with experts.
    ranks: Float[_Stored, ""]  # That share the experts.
    eager_s: Float[_Stored, ""]  # The least that the layers take when the host launches them one by one.
    graph_tokens: Float[_Stored, ""]  # The most decodes that replay one CUDA graph; below 1 without any graphs.
    front_end_s: Float[_Stored, ""]  # These two are the `Calibration`'s, for the engine to read.
    front_end_token_s: Float[_Stored, ""]

    def chunk_s(self, tokens: Int[ArrayLike, ""], cached: Int[ArrayLike, ""]) -> Float[Array, ""]:
        """The attention work of one prefill chunk, less the launch that the step's chunks share."""
        cell = CHUNK_TOKENS.cell(tokens) * CHUNK_CACHED.cells + CHUNK_CACHED.cell(cached)
        constant, per_token, per_cached, per_pair = row(self.by_chunk, cell)
        return constant + per_token * tokens + (per_cached + per_pair * tokens) * cached

    def step_s(self, batch: Batch) -> Float[Array, ""]:
        """The step's duration. Without chunks, it is affine in `context_sum` and `context_max`."""
        sequences = batch.decodes + batch.chunks
        (head_s,) = SEQUENCES.look_up(self.by_sequences, sequences)
        return jnp.where(sequences > 0, self.layers_s(batch) + head_s + self.attention_s(batch), 0.0)

    def layers_s(self, batch: Batch) -> Float[Array, ""]:
        """`kernels_s`, or the time that the host takes to launch them one by one, if it must and that is longer."""
        outside_graph = batch.prefill_tokens + jnp.maximum(batch.decodes - self.graph_tokens, 0)
        share = jnp.where(self.graph_tokens < 1, 1, jnp.minimum(outside_graph * (1 / HOST_BOUND_TOKENS), 1))
        return jnp.maximum(self.kernels_s(batch), share * self.eager_s)

    def kernels_s(self, batch: Batch) -> Float[Array, ""]:
        """The layers' kernels and exchanges, without attention."""
        (kernels_s,) = TOKENS.look_up(self.by_tokens, batch.padded_tokens)
        if batch.group_tokens is not None:
            kernels_s += GROUP_TOKENS.look_up(self.by_group_tokens, batch.group_tokens)[0]
        return kernels_s

    def stages_s(self, batch: Batch, stages: int) -> Float[Array, " stages"]:
        """`step_s` by pipeline stage. The last has the head and the host's time, and the others a send each."""
        step_s, sequences = self.step_s(batch), batch.decodes + batch.chunks
        if stages == 1:
            return step_s[None]
        (head_s,) = SEQUENCES.look_up(self.by_sequences, sequences)
        experts_s, sends_s = TOKENS.look_up(self.uneven_by_tokens, batch.padded_tokens)
        if batch.group_tokens is not None:
            experts_s += GROUP_TOKENS.look_up(self.by_group_tokens, batch.group_tokens)[0]
        layers_s = step_s - head_s - experts_s - sends_s
        ends_s = [sends_s / (stages - 1)] * (stages - 1) + [head_s]
        times_s = (
            self.by_stage[stage, 0] * layers_s + self.by_stage[stage, 1] * experts_s + end_s
            for stage, end_s in enumerate(ends_s)
        )
        return jnp.stack([jnp.where(sequences > 0, time_s, 0.0) for time_s in times_s])

    def attention_s(self, batch: Batch) -> Float[Array, ""]:
        terms = context_terms(jnp.asarray(batch.context_sum, float), jnp.asarray(batch.context_max, float))
        sliding_s, per_window, *full = DOUBLINGS.look_up(self.by_decodes, batch.decodes)
        decode_s, per_sum, per_max, mixed_s, *per_term = full
        decode_s += per_sum * terms[0] + per_max * terms[1]
        if batch.window_sum is not None:
            sliding_s += per_window * batch.window_sum

        prefill_s = self.prefill_launch_s + batch.chunk_s
        empty_tiles_s, prefill_share = DOUBLINGS.look_up(self.by_prefill_tokens, batch.prefill_tokens)
        mixed_s += empty_tiles_s * batch.decodes + prefill_share * prefill_s
        for factor, term in zip(per_term, terms, strict=True):
            mixed_s += factor * term
        mixed_s = jnp.maximum(mixed_s, jnp.maximum(prefill_s, decode_s))
        return jnp.where(batch.decodes > 0, jnp.where(batch.chunks > 0, mixed_s, decode_s) + sliding_s, prefill_s)


@jax.jit
def uniform_batch(
    cost: StepCost, window: _Size, decodes: _Size, context: _Size, prefill_tokens: _Size, cached: _Size
) -> Batch:
    """A `Batch` for `cost.step_s`: decodes of equal contexts beside at most one chunk, unpadded, on every rank.

    Args:
        cost: From `Deployment.step_cost`.
        window: The model's sliding window in tokens, or 0.
        decodes: Requests that decode one token.
        context: The tokens that each of them has in the KV cache.
        prefill_tokens: The tokens of the prefill chunk, or 0 without one.
        cached: The tokens that come before that chunk.
    """
    return Batch(
        decodes=jnp.asarray(decodes),
        context_sum=jnp.multiply(decodes, context),
        context_max=jnp.minimum(decodes, 1) * context,
        chunks=jnp.minimum(prefill_tokens, 1),
        prefill_tokens=jnp.asarray(prefill_tokens),
        chunk_s=cost.chunk_s(prefill_tokens, cached),
        padded_tokens=jnp.add(decodes, prefill_tokens),
        window_sum=jnp.minimum(context, window) * decodes,
        group_tokens=jnp.add(decodes, prefill_tokens) * cost.ranks.astype(int),
    )
