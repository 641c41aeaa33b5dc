"""The bytes that each GPU sends to each other in one training iteration."""

import numpy as np

from jaxsim.errors import InputError
from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.topology import Exchange, Traffic, traffic_matrix
from jaxsim.training.job import Job
from jaxsim.training.layer import layer_sizes
from jaxsim.training.layer_costs import split_of, take_rows
from jaxsim.training.layout import SHARDS_GRADIENTS, SHARDS_OPTIMIZER, SHARDS_WEIGHTS, Layout, PerLayout, in_domain
from jaxsim.training.space import checked_layouts
from jaxsim.training.stage import Stage, all_to_alls, message_bytes, stage_of, tp_tensors


def iteration_traffic(job: Job, layout: Layout) -> Traffic:
    """The traffic matrix of one iteration. Every stage is taken as a full one, and a tied table's gradient is left out.

    Args:
        job: From `training_job`.
        layout: One layout whose groups fill the HB domains evenly, such as `search(job).best`.

    Returns:
        A `jaxsim.topology.Traffic`, in bytes, with the labels tp, cp, ep, dp and pp.
    """
    layout, model = checked_layouts(job, layout), job.model
    sizes = take_rows(layer_sizes(job, split_of(layout)), 0)
    stage = stage_of(job.traced(), layout, sizes)
    sent = message_bytes(model, layout, stage, sizes)
    layer_runs = stage.micro_batches * stage.layers
    passes = layer_runs * layout.layer_passes

    # An all-reduce sends what a reduce-scatter and an all-gather do, so all are counted as those.
    tp_gathers = 2 * passes * tp_tensors(model, layout)
    if layout.pp > 1 and not layout.sequence_parallel:
        tp_gathers += 2 * layout.interleave * stage.micro_batches
    bytes_per_weight = _data_parallel_bytes_per_weight(job, layout, stage)
    exchanges = [
        Exchange("tp", "all_gather", float(tp_gathers * sent.tp)),
        Exchange("cp", "all_gather", float(layer_runs * layout.kv_passes * sent.cp)),
        Exchange("ep", "all_to_all", float(passes * all_to_alls(model) * sent.ep)),
        Exchange("dp", "all_gather", float(bytes_per_weight * stage.shared_weights), over=("cp", "ep", "dp")),
        Exchange("dp", "all_gather", float(bytes_per_weight * stage.expert_weights), over=("cp", "dp")),
        Exchange("pp", "pipeline", float(stage.micro_batches * sent.pp), chunks=int(layout.interleave)),
    ]
    return traffic_matrix(_group_shapes(job, layout), exchanges)


def _data_parallel_bytes_per_weight(job: Job, layout: Layout, stage: Stage) -> PerLayout | int:
    gradient_bytes = job.recipe.reduced_gradient_bytes
    if layout.zero_stage < SHARDS_OPTIMIZER:
        return 2 * gradient_bytes
    scatters = stage.micro_batches if layout.zero_stage >= SHARDS_GRADIENTS else 1
    gathers = 2 * stage.micro_batches if layout.zero_stage >= SHARDS_WEIGHTS else 1
    return scatters * gradient_bytes + gathers * BYTES_PER_ELEMENT


def _group_shapes(job: Job, layout: Layout) -> dict[str, tuple[int, int]]:
    """Each group's members in one HB domain, and its domains. Here "dp" is what EP leaves of DP."""
    inside = {axis: float(members) for axis, members in in_domain(layout, job.fabric.hb_domain_size).items()}
    inside["ep"] = min(inside["dp"], float(layout.ep))
    inside["dp"] /= inside["ep"]
    sizes = {"tp": layout.tp, "cp": layout.cp, "ep": layout.ep, "dp": layout.dp / layout.ep, "pp": layout.pp}
    exact = {axis: (inside[axis], size / inside[axis]) for axis, size in sizes.items()}
    shapes = {axis: (round(members), round(domains)) for axis, (members, domains) in exact.items()}
    if not np.allclose(list(exact.values()), list(shapes.values())):
        raise InputError(f"The groups of {layout} do not fill the HB domains evenly. Take one from valid_layouts().")
    return shapes
