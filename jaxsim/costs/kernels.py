"""The costs that are fitted to a profile of one model, on one GPU at one tensor-parallel size."""

from dataclasses import dataclass

import equinox as eqx
import numpy as np

from jaxsim.costs.attention import AttentionCost
from jaxsim.costs.monotone import Basis, Curve, Knots, MonotoneCost, Sizes, join, knots_field, ramps
from jaxsim.module import Module
from jaxsim.specs import Model
from jaxsim.specs.operators import DENSE_LAYERS, EMBEDDING, HEAD, MOE

# Tokens per expert at which arithmetic may overtake reading the weights; the fit blends them.
_RIDGES = (32, 64, 128, 256, 512)


class MoeCost(MonotoneCost):
    """A mixture-of-experts layer with its router: a roofline in token-to-expert assignments and active experts."""

    expert_knots: Knots = knots_field()
    # A GPU that holds 1/n of each measured expert reads and multiplies as much as 1/n of the experts and tokens.
    shards: int = eqx.field(static=True, default=1)

    def __check_init__(self) -> None:
        if not self.shards >= 1:
            raise ValueError("shards must be at least 1")

    def basis(self, *sizes: Sizes) -> Basis:
        assignments, experts = (np.asarray(size) / self.shards for size in sizes)
        rooflines = np.maximum(experts[..., None], assignments[..., None] / np.array(_RIDGES))
        return join(ramps(experts, self.expert_knots, open_ended=True), assignments[..., None], rooflines)


def expected_active_experts(model: Model, tokens: Sizes) -> Sizes:
    """Experts that at least one token visits, if each token chooses uniformly and independently."""
    return model.experts * (1 - (1 - model.experts_per_token / model.experts) ** tokens)


@dataclass(frozen=True)
class MeasuredRange:
    """The largest sizes that every kernel concerned was measured at; 0 where no such kernel was."""

    context: int = 0
    step_tokens: int = 0
    sequences: int = 0
    mixed_decodes: int = 0  # Beside a prefill chunk.
    unequal_contexts: bool = False


class KernelCosts(Module):
    """Seconds on one GPU, without collectives. Every leaf is a float array that can be differentiated.

    A family that is None was not measured, and comes from the GPU's pack. So `KernelCosts()` is the pack alone.
    """

    # One layer's projections, norms, RoPE and residuals, by tokens, with the MLP of a model that has no experts.
    # The shared experts and dense layers of an MoE model always come from the pack.
    layer: Curve | None = None
    embedding: Curve | None = None  # With the final norm; once a step, by tokens.
    head: Curve | None = None  # With the sampler; once a step, by sequences.
    attention: AttentionCost = eqx.field(default_factory=AttentionCost)  # One layer that sees the whole context.
    moe: MoeCost | None = None  # One layer's router and routed experts.
    measured: MeasuredRange = eqx.field(static=True, default=MeasuredRange())

    @property
    def families(self) -> dict[str, bool]:
        """Whether each family of operators was measured."""
        attention = {f"{name} attention": module for name, module in vars(self.attention).items()}
        modules = {DENSE_LAYERS: self.layer, EMBEDDING: self.embedding, HEAD: self.head, MOE: self.moe}
        return {name: module is not None for name, module in (modules | attention).items()}


def outside_measured_range(kernels: KernelCosts, context: int, step_tokens: int, sequences: int) -> list[str]:
    """A sentence for each way in which a run with these largest sizes leaves what the profile measured."""
    measured = kernels.measured
    sentences = [
        f"{what.format(f'{reached:,}')}, but the profile stops at {limit:,}; costs past that are extrapolated."
        for what, reached, limit in (
            ("Contexts reach {} tokens", context, measured.context),
            ("Steps reach {} tokens", step_tokens, measured.step_tokens),
            ("Steps reach {} sequences", sequences, measured.sequences),
        )
        if reached > limit > 0
    ]
    if kernels.attention.mixed is not None and measured.mixed_decodes + 1 < sequences <= measured.sequences:
        sentences.append(
            f"Steps reach {sequences:,} sequences, but the profile has at most {measured.mixed_decodes:,} decodes "
            "beside a prefill; mixed steps past that are extrapolated."
        )
    if kernels.attention.decode is not None and sequences > 1 and not measured.unequal_contexts:
        sentences.append("The profile has no batches of unequal contexts, so they cost as if all were at the mean.")
    if kernels.moe is not None and kernels.moe.shards > 1:
        sentences.append(
            "The MoE layer was not measured at this tensor-parallel size; its cost is that of "
            f"1/{kernels.moe.shards} of the weights and arithmetic at the size that was."
        )
    return sentences
