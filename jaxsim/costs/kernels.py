"""The kernels of one model on one GPU at one tensor-parallel degree."""

from dataclasses import dataclass

import equinox as eqx

from jaxsim.costs.attention import AttentionCost
from jaxsim.costs.curve import Curve
from jaxsim.costs.moe import MoeCost


@dataclass(frozen=True)
class MeasuredRange:
    """The largest sizes that every kernel concerned was measured at."""

    context: int
    step_tokens: int
    sequences: int
    mixed_decodes: int  # Beside a prefill chunk.
    unequal_contexts: bool


class KernelCosts(eqx.Module):
    """Seconds on one GPU, without collectives. Every leaf is a float array that can be differentiated."""

    layer: Curve  # One layer's projections, norms and dense MLP, by tokens.
    embedding: Curve  # With the final norm; once a step, by tokens.
    head: Curve  # With the sampler; once a step, by sequences.
    attention: AttentionCost  # One layer.
    moe: MoeCost | None  # One layer.
    measured: MeasuredRange = eqx.field(static=True)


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
        if reached > limit
    ]
    if measured.mixed_decodes + 1 < sequences <= measured.sequences:
        sentences.append(
            f"Steps reach {sequences:,} sequences, but the profile has at most {measured.mixed_decodes:,} decodes "
            "beside a prefill; mixed steps past that are extrapolated."
        )
    if sequences > 1 and not measured.unequal_contexts:
        sentences.append("The profile has no batches of unequal contexts, so they cost as if all were at the mean.")
    if kernels.moe is not None and kernels.moe.shards > 1:
        sentences.append(
            "The MoE layer was not measured at this tensor-parallel size; its cost is that of "
            f"1/{kernels.moe.shards} of the weights and arithmetic at the size that was."
        )
    return sentences
