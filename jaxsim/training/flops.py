"""The arithmetic in a model's forward pass, for one token. A backward pass does twice as much."""

from typing import NamedTuple

from jaxsim.specs import Model
from jaxsim.specs.operators import Attention, Gemm, Recurrence
from jaxsim.training.recipe import Recipe


class Flops(NamedTuple):
    """For all layers together."""

    linear: float
    attention: float  # With any recurrence.
    head: float


def shared_weights(model: Model, tp: int = 1) -> int:
    """One GPU's weights in the layers' matrices that every token goes through."""
    return sum(count * gemm.weights for gemm, count in model.operators_of(Gemm, tp).items())


def expert_weights(model: Model) -> int:
    """The weights of one routed expert from each layer."""
    routed = model.routed_experts
    return routed.inner_size * model.hidden_size * model.moe_layers if routed else 0


def heads_per_layer(model: Model) -> float:
    """The attention heads of an average layer."""
    return sum(count * each.shape.heads for each, count in model.operators_of(Attention).items()) / model.layers


def forward_flops(model: Model, recipe: Recipe) -> Flops:
    """FlashAttention skips the masked scores, so they count only for the unfused kernel."""
    length = recipe.seq_length
    attention = sum(count * each.flops_per_token for each, count in model.operators_of(Recurrence).items())
    for operator, count in model.operators_of(Attention).items():
        shape = operator.shape
        window = min(shape.window or length, length)
        keys = window * (1 - window / (2 * length)) if recipe.attention == "flash" else length
        attention += 2.0 * count * keys * shape.heads * (shape.query_size + shape.value_size)
    return Flops(
        linear=2.0 * (shared_weights(model) + model.experts_per_token * expert_weights(model)),
        attention=attention,
        head=2.0 * model.head().weights,
    )
