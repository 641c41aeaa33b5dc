"""Reducing cost modules to a `StepCost`, outside the engine's loop and differentiably."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs import KernelCosts, PrefillAttention, expected_active_experts
from jaxsim.specs import BYTES_PER_ELEMENT, ModelShape
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, SEQUENCES, TOKENS, StepCost
from jaxsim.topology import Link


def _as_float(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=float)


class CostScale(eqx.Module):
    """A multiplier on each family of operators. The derivative with respect to one, at 1, is that family's effect."""

    dense: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)
    moe: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)
    prefill_attention: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)
    decode_attention: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)
    head: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)
    collective: Float[Array, ""] = eqx.field(default=1.0, converter=_as_float)


def step_cost(
    model: ModelShape, kernels: KernelCosts, tensor_parallel_size: int, link: Link, scale: CostScale
) -> StepCost:
    """Tabulate the whole model's step. Differentiable in `kernels`, `link` and `scale`."""
    scale = jax.tree.map(jnp.abs, scale)
    attention = kernels.attention
    prefill_scale = model.layers * scale.prefill_attention
    decode_scale = model.layers * scale.decode_attention

    sizes = DOUBLINGS.ends
    by_decodes = jnp.concatenate([attention.decode.coefficients(sizes), attention.mixed.coefficients(sizes)], axis=-1)
    # The second is a share of the prefill's time, which is scaled already.
    by_prefill_tokens = attention.mixed.chunk_coefficients(sizes) * jnp.array([[[decode_scale, 1.0]]])
    return StepCost(
        by_tokens=TOKENS.table(_layers_s(model, kernels, tensor_parallel_size, link, scale)),
        by_sequences=SEQUENCES.table(_head_s(model, kernels, tensor_parallel_size, link, scale)),
        by_decodes=DOUBLINGS.table(decode_scale * by_decodes),
        by_prefill_tokens=DOUBLINGS.table(by_prefill_tokens),
        by_chunk=prefill_scale * _chunk_table(attention.prefill),
        prefill_launch_s=prefill_scale * attention.prefill.launch_s,
    )


def _layers_s(
    model: ModelShape, kernels: KernelCosts, gpus: int, link: Link, scale: CostScale
) -> Float[Array, "2 cells"]:
    tokens = TOKENS.ends
    time_s = scale.dense * (model.layers * kernels.layer(tokens) + kernels.embedding(tokens))
    if kernels.moe is not None:
        moe_s = kernels.moe(tokens * model.experts_per_token, expected_active_experts(model, tokens))
        time_s += scale.moe * model.layers * moe_s
    all_reduces = 2 * model.layers + 1  # After attention, after the MLP, and after the split embedding table.
    all_reduce_s = link.all_reduce_s(tokens * model.hidden_size * BYTES_PER_ELEMENT, gpus)
    return time_s + scale.collective * all_reduces * all_reduce_s


def _head_s(
    model: ModelShape, kernels: KernelCosts, gpus: int, link: Link, scale: CostScale
) -> Float[Array, "2 cells"]:
    sequences = SEQUENCES.ends
    gather_s = link.all_gather_s(sequences * model.vocab_size * BYTES_PER_ELEMENT, gpus)
    return scale.head * kernels.head(sequences) + scale.collective * gather_s


def _chunk_table(prefill: PrefillAttention) -> Float[Array, "chunk_cells 4"]:
    tokens = CHUNK_TOKENS.ends[:, :, None, None]
    corners_s = (prefill(tokens, CHUNK_CACHED.ends) - prefill.launch_s) * (tokens > 0)
    in_tokens = CHUNK_TOKENS.lines(corners_s)  # Power of tokens, token cell, end of the cached cell, cached cell.
    in_both = CHUNK_CACHED.lines(in_tokens.transpose(2, 3, 0, 1))
    return in_both.transpose(3, 1, 0, 2).reshape(-1, 4)
