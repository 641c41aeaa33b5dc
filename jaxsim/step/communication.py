"""What the GPUs of an engine send each other in a step, and how long that takes on the fabric.

Sizes are worked out on the host and priced by one small program, which all models, GPUs and degrees share.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim.costs import Calibration
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.pack.precision import PRECISIONS
from jaxsim.programs import KeptJit
from jaxsim.specs import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, ModelShape, Parallelism
from jaxsim.specs.parallelism import GATHERING, HIGH_THROUGHPUT, LOW_LATENCY
from jaxsim.step.cost import GRIDS
from jaxsim.step.experts import dispatch_rounds, load_excess
from jaxsim.step.shard import Shard
from jaxsim.topology import Fabric, Group, collective_s, dispatch_s, joined_group, nested_groups, send_s

PIPELINE_SEND = "pipeline_send"


class Exchange(NamedTuple):
    name: str  # In a breakdown.
    follows: str  # The size in `GRIDS`.
    kind: str  # A collective, "send" or an all-to-all backend.
    over: str  # "tensor", "pipeline", "data" or "expert".


class Load(NamedTuple):
    """At the ends of the grid's cells."""

    repeats: Sizes | float
    sent_bytes: Sizes


def exchanges_s(shard: Shard, calibration: Calibration) -> dict[Exchange, Seconds]:
    """For all layers together, at the ends of each grid's cells."""
    parallelism = shard.parallelism
    if shard.fabric is None or parallelism.gpus == 1:
        return {}
    sizes = np.array([parallelism.tensor, parallelism.pipeline, parallelism.data, shard.model.experts_per_token], float)
    factors = calibration.collective_latency, calibration.collective_bandwidth
    loads = exchanges(shard.model, parallelism)
    return dict(zip(sorted(loads), _priced_s(shard.fabric, loads, sizes, *factors), strict=True))


@functools.lru_cache(maxsize=256)
def exchanges(model: ModelShape, parallelism: Parallelism) -> dict[Exchange, Load]:
    token_bytes, tensor, stages = model.hidden_size * BYTES_PER_ELEMENT, parallelism.tensor, parallelism.pipeline
    hidden_bytes = GRIDS["tokens"].ends * float(token_bytes)
    loads = _expert_exchanges(model, parallelism) if parallelism.data > 1 else {}
    if tensor > 1:
        # Beside other ranks, each GPU sends the experts its own part of the tokens, and so has nothing to sum after.
        parted = model.moe_layers if parallelism.expert and parallelism.data > 1 else 0
        all_reduces = 2 * model.layers + 1 - parted  # After attention, the MLP, and the split embedding table.
        logit_bytes = GRIDS["sequences"].ends * float(model.vocab_size * BYTES_PER_ELEMENT)
        loads[Exchange("all_reduce", "tokens", "graph_all_reduce", "tensor")] = Load(all_reduces, hidden_bytes)
        loads[Exchange("all_gather", "sequences", "all_gather", "tensor")] = Load(1, logit_bytes)
        if model.qk_norm_across_heads:  # Two 32-bit sums for each token.
            sums = Load(model.layers, GRIDS["tokens"].ends * 8.0)
            loads[Exchange("qk_norm_all_reduce", "tokens", "graph_all_reduce", "tensor")] = sums
        if parted:
            loads[Exchange("all_gather", "tokens", "all_gather", "tensor")] = Load(parted, hidden_bytes)
    if stages > 1:
        # The hidden states and the residual. Each GPU sends its slice, and the next stage gathers them.
        loads[Exchange(PIPELINE_SEND, "tokens", "send", "pipeline")] = Load(2 * (stages - 1), hidden_bytes / tensor)
        if tensor > 1:
            loads[Exchange(PIPELINE_SEND, "tokens", "all_gather", "tensor")] = Load(2 * (stages - 1), hidden_bytes)
    return {exchange: Load(np.asarray(repeats, float), sent_bytes) for exchange, (repeats, sent_bytes) in loads.items()}


def _expert_exchanges(model: ModelShape, parallelism: Parallelism) -> dict[Exchange, Load]:
    """Tokens go to the experts in the format that these multiply in, and come back in 16 bits."""
    precision, backend, ranks = model.expert_precision, parallelism.all2all_backend, parallelism.data
    sent_element_bytes = (
        BYTES_PER_ELEMENT if PRECISIONS[precision].arithmetic == "bf16" else BYTES_PER_WEIGHT[precision]
    )
    alike_tokens = GRIDS["tokens"].ends * float(ranks)  # Of the group, if every rank has as many as this one.
    loads = {}
    for name, collective, element_bytes in (
        ("expert_dispatch", "all_gather", sent_element_bytes),
        ("expert_combine", "reduce_scatter", BYTES_PER_ELEMENT),
    ):
        token_bytes = float(model.hidden_size * element_bytes)
        if backend == GATHERING:
            # A link of the ring carries the parts of all ranks but one: with two ranks the larger part, and with many
            # nearly the sum. This blend of the two has that load, and the step's slowest rank has the most tokens.
            over, own = "expert" if parallelism.expert else "data", 1 / (ranks - 1) ** 2
            shares = {"tokens": (own, alike_tokens), "group_tokens": (1 - own, GRIDS["group_tokens"].ends)}
            for follows, (share, tokens) in shares.items():
                loads[Exchange(name, follows, collective, over)] = Load(share * model.moe_layers, tokens * token_bytes)
        else:
            rounds = dispatch_rounds(parallelism, alike_tokens)
            tokens = alike_tokens / rounds
            busiest_tokens = tokens * load_excess(model, parallelism, tokens) / parallelism.expert_gpus
            loads[Exchange(name, "tokens", backend, "expert")] = Load(
                rounds * model.moe_layers, busiest_tokens * token_bytes
            )
    return loads


@KeptJit
def _priced_s(
    fabric: Fabric,
    loads: dict[Exchange, Load],
    sizes: Float[Array, "4"],
    latency_factor: Float[Array, ""],
    bytes_factor: Float[Array, ""],
) -> list[Seconds]:
    """In the order of the sorted exchanges."""
    *degrees, choices = jnp.unstack(sizes)
    # Tracing is most of what a short command costs, so tensor parallelism alone places nothing else.
    placed = degrees[:1] if all(exchange.over == "tensor" for exchange in loads) else degrees
    groups = dict(zip(("tensor", "pipeline", "data"), nested_groups(placed, fabric.hb_domain_size), strict=False))
    if "data" in groups:
        groups["expert"] = joined_group(groups["tensor"], groups["data"])

    times_s: dict[Exchange, Seconds] = {}
    for kind, over in sorted({(exchange.kind, exchange.over) for exchange in loads}):
        alike = {exchange: load for exchange, load in loads.items() if (exchange.kind, exchange.over) == (kind, over)}
        sent_bytes = jnp.concatenate([load.sent_bytes for load in alike.values()], axis=1)
        once_s = _once_s(fabric, kind, sent_bytes, groups[over], choices)
        latency_s = once_s[0, 0]  # Every grid starts at 0.
        once_s = jnp.abs(latency_factor) * latency_s + jnp.abs(bytes_factor) * (once_s - latency_s)
        parts_s = jnp.split(once_s, np.cumsum([load.sent_bytes.shape[1] for load in alike.values()])[:-1], axis=1)
        times_s |= {exchange: alike[exchange].repeats * part_s for exchange, part_s in zip(alike, parts_s, strict=True)}
    return [times_s[exchange] for exchange in sorted(loads)]


def _once_s(fabric: Fabric, kind: str, sent_bytes: Array, group: Group, choices: Array) -> Seconds:
    if kind in (LOW_LATENCY, HIGH_THROUGHPUT):
        return dispatch_s(fabric, sent_bytes, choices, group, merged=kind == HIGH_THROUGHPUT)
    if kind != "send":
        return collective_s(fabric, kind, sent_bytes, group)
    # The mean over the stages. The last of a domain sends to the first of the next, which is on another rail.
    leaving = (group.domains - 1) / (group.size - 1)
    apart = jnp.stack([0, group.domain_stride]).reshape(2, 1, 1)
    inside_s, across_s = send_s(fabric, sent_bytes, apart, jnp.minimum(group.per_domain - 1, 1))
    return inside_s + leaving * (across_s - inside_s)
