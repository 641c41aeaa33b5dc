"""Reducing a shard's operators to a `StepCost`, outside the engine's loop and differentiably."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs import Calibration
from jaxsim.costs.monotone import Seconds
from jaxsim.costs.numbers import as_float, is_traced, stack
from jaxsim.costs.pack.work import Times
from jaxsim.specs.parallelism import MAX_STAGES
from jaxsim.step.batch import Batch
from jaxsim.step.calibrated import calibrated
from jaxsim.step.communication import PIPELINE_SEND, Exchange, exchanges_s
from jaxsim.step.cost import DOUBLINGS, GRIDS, LARGEST_GRAPH_TOKENS, TOKENS, StepCost
from jaxsim.step.kernel_times import KernelTimes, kernel_times
from jaxsim.step.shard import Shard


def step_cost(shard: Shard, calibration: Calibration, graph_tokens: ArrayLike = LARGEST_GRAPH_TOKENS) -> StepCost:
    """Tabulate the whole model's step. Differentiable in the kernels, the hardware, the fabric and `calibration`.

    `graph_tokens` are those of the largest CUDA graph, or below 1 without any.
    """
    others = {
        "by_stage": _stage_shares(shard),
        "ranks": as_float(shard.parallelism.data),
        "graph_tokens": as_float(graph_tokens),
    }
    arguments = kernel_times(shard), exchanges_s(shard, calibration), calibration, as_float(shard.model.layers), others
    if is_traced(arguments):
        return _compiled_tables(*arguments)
    return jax.device_put(_tables(*jax.device_get(arguments)))


def step_breakdown(
    shard: Shard, calibration: Calibration, batch: Batch, graph_tokens: ArrayLike = LARGEST_GRAPH_TOKENS
) -> dict[str, Float[Array, ""]]:
    """Seconds by operator, for all layers together. They sum to `step_cost(shard, calibration).step_s(batch)`.

    In a mixed step, the prefill has the time that it would take alone, and the decodes have what they add to it.
    """
    cost = step_cost(shard, calibration, graph_tokens)
    return _breakdown(cost, kernel_times(shard), exchanges_s(shard, calibration), calibration, batch)


def _tables(
    kernels: KernelTimes,
    exchanged_s: dict[Exchange, Seconds],
    calibration: Calibration,
    layers: Float[Array, ""],
    others: dict[str, Array],
) -> StepCost:
    calibration = jax.tree.map(abs, calibration)
    times = calibrated(kernels, exchanged_s, calibration)

    def total_s(size: str, start: str = "") -> Times:
        parts_s = (time_s for name, time_s in times.operators_s[size].items() if name.startswith(start))
        return sum(parts_s, np.zeros(GRIDS[size].ends.shape))

    return StepCost(
        **{f"by_{size}": grid.table(total_s(size)) for size, grid in GRIDS.items()},
        by_decodes=DOUBLINGS.table(times.by_decodes),
        by_prefill_tokens=DOUBLINGS.table(times.by_prefill_tokens),
        by_chunk=times.by_chunk,
        prefill_launch_s=times.prefill_launch_s,
        uneven_by_tokens=TOKENS.table(stack([total_s("tokens", "expert"), total_s("tokens", PIPELINE_SEND)], axis=-1)),
        eager_s=calibration.eager_layer_s * layers,
        front_end_s=calibration.front_end_s,
        front_end_token_s=calibration.front_end_token_s,
        **others,
    )


_compiled_tables = jax.jit(_tables)


@jax.jit
def _breakdown(
    cost: StepCost, kernels: KernelTimes, exchanged_s: dict[Exchange, Seconds], calibration: Calibration, batch: Batch
) -> dict[str, Float[Array, ""]]:
    sequences = batch.decodes + batch.chunks
    prefill_s = jnp.where(batch.chunks > 0, cost.prefill_launch_s + batch.chunk_s, 0)
    times_s = {"prefill_attention": prefill_s, "decode_attention": cost.attention_s(batch) - prefill_s}
    sizes: dict[str, Any] = {"tokens": batch.padded_tokens, "group_tokens": batch.group_tokens, "sequences": sequences}
    for size, at_ends in calibrated(kernels, exchanged_s, jax.tree.map(abs, calibration)).operators_s.items():
        if at_ends:
            table = GRIDS[size].table(jnp.stack(list(at_ends.values()), axis=-1))
            for name, time_s in zip(at_ends, GRIDS[size].look_up(table, sizes[size]), strict=True):
                times_s[name] = times_s.get(name, 0) + time_s
    times_s["host"] += cost.layers_s(batch) - cost.kernels_s(batch)
    return {name: jnp.where(sequences > 0, time_s, 0) for name, time_s in times_s.items()}


def _stage_shares(shard: Shard) -> Float[np.ndarray, "stages 2"]:
    model, shares = shard.model, np.zeros((MAX_STAGES, 2))
    for stage, layers in enumerate(shard.parallelism.stage_layers(model)):
        _, moe_layers = model.split_by_mlp(layers)
        shares[stage] = len(layers) / model.layers, len(moe_layers) / max(model.moe_layers, 1)
    return shares
