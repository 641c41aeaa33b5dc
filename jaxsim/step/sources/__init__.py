"""Where an operator's time comes from: a profile of the model, or else the GPU's pack, or else a formula."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jaxsim.costs.derived import Decodes
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.errors import InputError
from jaxsim.specs.operators import SHARED_EXPERTS, Attention, Gemm, Operator, TpCollective
from jaxsim.specs.precision import BYTES_PER_WEIGHT
from jaxsim.step.shard import Shard
from jaxsim.step.sources.base import CostSource, Mixed, OperatorCost, Prefill
from jaxsim.step.sources.formula import FormulaSource
from jaxsim.step.sources.pack import PackSource
from jaxsim.step.sources.profile import ProfileSource

SOURCES: tuple[type[CostSource], ...] = ProfileSource, PackSource, FormulaSource  # The most trusted first.

_Cost = TypeVar("_Cost")


class AttentionCosts(NamedTuple):
    """One layer's attention, for the layers of a model that have the same."""

    attention: Attention
    layers: int
    prefill: Prefill
    decode: Decodes
    mixed: Mixed
    sources: dict[str, str]  # Of "prefill", "decode" and "mixed".


def operator_costs(shard: Shard) -> list[OperatorCost]:
    """The cost of every kernel in a step but attention, each from the first source that knows it."""
    counts = shard.operators
    left: dict[Operator, int] = {
        operator: count
        for operator, count in counts.items()
        if not isinstance(operator, Attention | TpCollective) and not getattr(operator, "is_in_attention", False)
    }
    costs: list[OperatorCost] = []
    for source in SOURCES:
        found = source(shard).costs(left)
        covered = {operator for cost in found for operator in cost.covers}
        left = {operator: count for operator, count in left.items() if operator not in covered}
        costs += found
    if left:
        raise InputError(f"{shard.model.name} has an operator that nothing can price: {next(iter(left))}.")
    return [
        _on_side_stream(shard, cost, counts[cost.covers[0]])
        if shard.family_of(cost.covers[0]) == SHARED_EXPERTS
        else cost
        for cost in costs
    ]


def attention_costs(shard: Shard) -> list[AttentionCosts]:
    """The costs of each distinct attention in the model, with those over the whole context first."""
    sources = [source(shard) for source in SOURCES]

    def first(look_up: Callable[[CostSource], _Cost | None]) -> tuple[_Cost, str]:
        return next((cost, source.name) for source in sources if (cost := look_up(source)) is not None)

    def costs_of(attention: Attention, layers: int) -> AttentionCosts:
        prefill, of_prefill = first(lambda source: source.prefill(attention))
        decode, of_decode = first(lambda source: source.decode(attention))
        mixed, of_mixed = first(lambda source: source.mixed(attention, prefill, decode))
        names = {"prefill": of_prefill, "decode": of_decode, "mixed": of_mixed}
        return AttentionCosts(attention, layers, prefill, decode, mixed, names)

    attentions = shard.model.operators_of(Attention, shard.parallelism.tensor)
    return [costs_of(each, attentions[each]) for each in sorted(attentions, key=lambda each: each.shape.window)]


def _on_side_stream(shard: Shard, cost: OperatorCost, count: int) -> OperatorCost:
    """In a small step, shared experts run beside the routed ones, and cost those only the memory's bandwidth."""
    (operator,), weight_bytes = cost.covers, 0.0
    if isinstance(operator, Gemm):
        weight_bytes = count * operator.weights * BYTES_PER_WEIGHT[operator.shape.precision]

    def time_s(tokens: Sizes) -> Seconds:
        is_alone = tokens > shard.choices.side_stream_tokens
        return is_alone * cost.time_s(tokens) + ~is_alone * (weight_bytes / shard.hardware.memory_bandwidth_bytes_per_s)

    return cost._replace(time_s=time_s)
