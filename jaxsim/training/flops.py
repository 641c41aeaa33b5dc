"""The arithmetic in a model's forward pass, for one token. A backward pass does twice as much."""

from typing import NamedTuple

from jaxsim.specs import Matrix, ModelShape
from jaxsim.training.recipe import Recipe


class Flops(NamedTuple):
    """For all layers together."""

    linear: float
    attention: float
    head: float


def shared_matrices(model: ModelShape, tp: int = 1) -> dict[str, Matrix]:
    """One GPU's part of those in the layers that every token goes through."""
    router = {"router": Matrix(model.experts, model.hidden_size, "bf16", model.moe_layers)} if model.experts else {}
    return model.attention_matrices(tp) | model.mlp_matrices(tp) | router


def shared_weights(model: ModelShape, tp: int = 1) -> int:
    return sum(matrix.outputs * matrix.inputs * matrix.repeats for matrix in shared_matrices(model, tp).values())


def expert_weights(model: ModelShape) -> int:
    """Of one routed expert in each layer."""
    return (2 + model.gated_mlp) * model.hidden_size * model.intermediate_size * model.moe_layers


def forward_flops(model: ModelShape, recipe: Recipe) -> Flops:
    """FlashAttention skips the masked scores, so they count only for the unfused kernel."""
    length = recipe.seq_length
    keys: float = model.layers * length
    if recipe.attention == "flash":
        window = min(model.sliding_window, length)
        keys = (model.layers - model.sliding_layers) * length / 2
        keys += model.sliding_layers * window * (1 - window / (2 * length))
    return Flops(
        linear=2.0 * (shared_weights(model) + model.experts_per_token * expert_weights(model)),
        attention=2.0 * keys * model.heads * (2 * model.head_dim + model.rope_head_dim),
        head=2.0 * model.hidden_size * model.vocab_size,
    )
