"""A mixture of experts."""

from dataclasses import dataclass

from jaxsim.errors import InputError
from jaxsim.specs.layers.base import LayerContext, LayerKind
from jaxsim.specs.layers.mlp import Mlp, mlp_modules
from jaxsim.specs.operators import MOE, SHARED_EXPERTS, Gemm, GemmShape, MoeShape, Operator, RoutedExperts, TpCollective
from jaxsim.specs.precision import BYTES_PER_ELEMENT


@dataclass(frozen=True)
class Experts(LayerKind):
    """A router and its experts, perhaps beside shared experts that every token goes through.

    Attributes:
        experts: Routed experts.
        experts_per_token: How many of them each token visits.
        intermediate_size: The width of one.
        shared_intermediate_size: The width of all the shared experts together, or 0 without any.
        is_gated: Whether an expert has three matrices, and not two.
    """

    experts: int
    experts_per_token: int
    intermediate_size: int
    shared_intermediate_size: int = 0
    is_gated: bool = True

    title = "MoE"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts_per_token > self.experts:
            raise InputError(f"A token cannot use {self.experts_per_token} of {self.experts} experts.")

    def operators(self, context: LayerContext) -> list[Operator]:
        hidden, precision = context.hidden_size, context.precision_of("experts")
        shape = MoeShape(hidden, self.intermediate_size, self.experts, self.experts_per_token, precision=precision)
        operators: list[Operator] = [context.norm()]
        if self.shared_intermediate_size:
            shared = Mlp(self.shared_intermediate_size, self.is_gated)
            operators += shared.inner_operators(context, "shared_", SHARED_EXPERTS)
        operators += [Gemm("router", GemmShape(self.experts, hidden), MOE), RoutedExperts(shape, self.is_gated)]
        if context.is_sequence_parallel_moe:  # Each GPU gets its own tokens back whole, so there is nothing to sum.
            return [*operators, TpCollective("all_gather", "all_gather", hidden * BYTES_PER_ELEMENT)]
        return [*operators, context.all_reduce()]

    @property
    def split_sizes(self) -> tuple[int, ...]:
        return self.intermediate_size, self.shared_intermediate_size

    def checkpoint_modules(self) -> dict[str, list[str]]:
        shared = mlp_modules("shared_", "mlp.shared_experts") if self.shared_intermediate_size else {}
        return shared | {"experts": [f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")]}
