"""What the GPUs of an engine send each other in a step, and how long that takes on the fabric.

Sizes are worked out on the host and priced by one small program, which all models, GPUs and degrees share.
"""

import functools
from collections import Counter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim.costs import Calibration
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.programs import KeptJit
from jaxsim.specs import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, Model, Parallelism
from jaxsim.specs.operators import TpCollective
from jaxsim.specs.parallelism import GATHERING, HIGH_THROUGHPUT, LOW_LATENCY
from jaxsim.specs.precision import ARITHMETIC
from jaxsim.step.cost import GRIDS
from jaxsim.step.experts import dispatch_rounds, load_excess
from jaxsim.step.kernel_choices import KernelChoices
from jaxsim.step.parts import Part, Size
from jaxsim.step.shard import Shard
from jaxsim.topology import Fabric, Group, collective_s, dispatch_s, joined_group, nested_groups, send_s

_PIPELINE_SEND = Part("pipeline_send", "tokens", "pipeline_send")


class Exchange(NamedTuple):
    """One kind of message among one group of GPUs."""

    part: Part
    kind: str  # A collective, "send" or an all-to-all backend.
    over: str  # "tensor", "pipeline", "data" or "expert".
    number: int = 0  # It tells apart those that differ only in their bytes.


class Messages(NamedTuple):
    """How often an exchange runs in a step, and its bytes, at the ends of its grid's cells."""

    repeats: Sizes | float
    sent_bytes: Sizes


def communication_times(shard: Shard, calibration: Calibration) -> dict[Part, Seconds]:
    """The exchanges of all layers together, at the ends of the grids' cells, as if none were hidden."""
    parallelism = shard.parallelism
    if shard.fabric is None or parallelism.gpus == 1:
        return {}
    sizes = np.array([parallelism.tensor, parallelism.pipeline, parallelism.data, shard.model.experts_per_token], float)
    factors = calibration.collective_latency, calibration.collective_bandwidth
    messages = exchanges(shard.model, parallelism, shard.choices)
    parts = sorted({exchange.part for exchange in messages})
    return dict(zip(parts, _priced_s(shard.fabric, messages, sizes, *factors), strict=True))


@functools.lru_cache(maxsize=256)
def exchanges(model: Model, parallelism: Parallelism, choices: KernelChoices) -> dict[Exchange, Messages]:
    tensor, stages = parallelism.tensor, parallelism.pipeline
    messages = _tensor_exchanges(model, parallelism) if tensor > 1 else {}
    if parallelism.data > 1:
        messages = _expert_exchanges(model, parallelism, choices) | messages
    if stages > 1:
        # The hidden states and the residual. Each GPU sends its slice, and the next stage gathers them.
        hidden_bytes, sends = GRIDS["tokens"].ends * float(model.hidden_size * BYTES_PER_ELEMENT), 2 * (stages - 1)
        messages[Exchange(_PIPELINE_SEND, "send", "pipeline")] = Messages(sends, hidden_bytes / tensor)
        if tensor > 1:
            messages[Exchange(_PIPELINE_SEND, "all_gather", "tensor")] = Messages(sends, hidden_bytes)
    return {exchange: each._replace(repeats=np.asarray(each.repeats, float)) for exchange, each in messages.items()}


def _tensor_exchanges(model: Model, parallelism: Parallelism) -> dict[Exchange, Messages]:
    tp, messages = parallelism.tensor, dict[Exchange, Messages]()
    in_layers = model.operators(tp, is_sequence_parallel_moe=parallelism.is_sequence_parallel_moe)
    for operator, count in (Counter(in_layers) + Counter(model.outer_operators(tp))).items():
        if isinstance(operator, TpCollective):
            part = Part(operator.name, "tokens", operator.kind)
            kind = "graph_all_reduce" if operator.kind == "all_reduce" else operator.kind
            exchange = Exchange(part, kind, "tensor", number=sum(other.part == part for other in messages))
            messages[exchange] = Messages(count, GRIDS["tokens"].ends * float(operator.bytes_per_token))
    logit_bytes = GRIDS["sequences"].ends * float(model.vocab_size * BYTES_PER_ELEMENT)
    logits = Exchange(Part("all_gather", "sequences", "all_gather"), "all_gather", "tensor")
    return messages | {logits: Messages(1, logit_bytes)}


def _expert_exchanges(model: Model, parallelism: Parallelism, choices: KernelChoices) -> dict[Exchange, Messages]:
    """Tokens go to the experts in the format that these multiply in, and come back in 16 bits."""
    precision, backend, ranks = model.expert_precision, parallelism.all2all_backend, parallelism.data
    sent_element_bytes = BYTES_PER_ELEMENT if ARITHMETIC[precision] == "bf16" else BYTES_PER_WEIGHT[precision]
    alike_tokens = GRIDS["tokens"].ends * float(ranks)  # Of the group, if every rank has as many as this one.
    messages = {}
    for name, collective, element_bytes in (
        ("expert_dispatch", "all_gather", sent_element_bytes),
        ("expert_combine", "reduce_scatter", BYTES_PER_ELEMENT),
    ):
        token_bytes = float(model.hidden_size * element_bytes)
        if backend == GATHERING:
            # A link of the ring carries the parts of all ranks but one: with two ranks the larger part, and with many
            # nearly the sum. This blend of the two has that load, and the step's slowest rank has the most tokens.
            over, own = "expert" if parallelism.expert else "data", 1 / (ranks - 1) ** 2
            shares: dict[Size, tuple[float, Sizes]] = {
                "tokens": (own, alike_tokens),
                "group_tokens": (1 - own, GRIDS["group_tokens"].ends),
            }
            for follows, (share, tokens) in shares.items():
                exchange = Exchange(Part(name, follows, "expert_exchange"), collective, over)
                messages[exchange] = Messages(share * model.moe_layers, tokens * token_bytes)
        else:
            rounds = dispatch_rounds(parallelism, choices, alike_tokens)
            tokens = alike_tokens / rounds
            busiest_tokens = tokens * load_excess(model, parallelism, tokens) / parallelism.expert_gpus
            exchange = Exchange(Part(name, "tokens", "expert_exchange"), backend, "expert")
            messages[exchange] = Messages(rounds * model.moe_layers, busiest_tokens * token_bytes)
    return messages


@KeptJit
def _priced_s(
    fabric: Fabric,
    messages: dict[Exchange, Messages],
    sizes: Float[Array, "4"],
    latency_factor: Float[Array, ""],
    bytes_factor: Float[Array, ""],
) -> list[Seconds]:
    """The time of each part, in sorted order. `sizes` are the three degrees, and the experts that a token visits."""
    *degrees, experts_per_token = jnp.unstack(sizes)
    # Tracing is most of what a short command costs, so tensor parallelism alone places nothing else.
    placed = degrees[:1] if all(exchange.over == "tensor" for exchange in messages) else degrees
    groups = dict(zip(("tensor", "pipeline", "data"), nested_groups(placed, fabric.hb_domain_size), strict=False))
    if "data" in groups:
        groups["expert"] = joined_group(groups["tensor"], groups["data"])
    parts_s: dict[Part, Any] = {}
    for kind, over in sorted({(exchange.kind, exchange.over) for exchange in messages}):
        alike = [exchange for exchange in messages if (exchange.kind, exchange.over) == (kind, over)]
        sent_bytes = [messages[exchange].sent_bytes for exchange in alike]
        once_s = _once_s(fabric, kind, jnp.concatenate(sent_bytes, axis=1), groups[over], experts_per_token)
        latency_s = once_s[0, 0]  # Every grid starts at 0.
        once_s = jnp.abs(latency_factor) * latency_s + jnp.abs(bytes_factor) * (once_s - latency_s)
        starts = np.cumsum([each.shape[1] for each in sent_bytes])[:-1]
        for exchange, time_s in zip(alike, jnp.split(once_s, starts, axis=1), strict=True):
            parts_s[exchange.part] = parts_s.get(exchange.part, 0) + messages[exchange].repeats * time_s
    return [parts_s[part] for part in sorted(parts_s)]


def _once_s(fabric: Fabric, kind: str, sent_bytes: Array, group: Group, experts_per_token: Array) -> Array:
    if kind in (LOW_LATENCY, HIGH_THROUGHPUT):
        return dispatch_s(fabric, sent_bytes, experts_per_token, group, merged=kind == HIGH_THROUGHPUT)
    if kind != "send":
        return collective_s(fabric, kind, sent_bytes, group)
    # The mean over the stages. The last of a domain sends to the first of the next, which is on another rail.
    leaving = (group.domains - 1) / (group.size - 1)
    apart = jnp.stack([0, group.domain_stride]).reshape(2, 1, 1)
    inside_s, across_s = send_s(fabric, sent_bytes[None], apart, jnp.minimum(group.per_domain - 1, 1))
    return inside_s + leaving * (across_s - inside_s)
