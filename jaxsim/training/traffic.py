"""Who sends how much to whom in one iteration of a layout."""

import numpy as np

from jaxsim.errors import InputError
from jaxsim.specs import BYTES_PER_ELEMENT
from jaxsim.topology import Exchange, Traffic, traffic_matrix
from jaxsim.training.iteration import rows_of, tabulate
from jaxsim.training.job import Job
from jaxsim.training.layout import Layout, in_domain
from jaxsim.training.memory import stage_weights
from jaxsim.training.space import checked_layouts
from jaxsim.training.stage import stage_of
from jaxsim.training.transfers import all_to_alls, messages, tp_tensors


def iteration_traffic(job: Job, layout: Layout) -> Traffic:
    """Labelled tp, cp, ep, dp and pp, with every stage taken as a full one. A tied table's gradient is left out."""
    layout = checked_layouts(job, layout)
    tables, stage, model = tabulate(job, layout), stage_of(job, layout), job.model
    sizes = rows_of(tables.sizes, tables.row)
    sent, weights = messages(model, layout, stage, sizes), stage_weights(job, layout, stage, sizes)
    layer_runs = stage.micro_batches * stage.layers
    passes = layer_runs * layout.layer_passes

    # An all-reduce sends what a reduce-scatter and an all-gather do, so all are counted as those.
    tp_gathers = 2 * passes * tp_tensors(model, layout)
    if layout.pp > 1 and not layout.sequence_parallel:
        tp_gathers += 2 * layout.interleave * stage.micro_batches
    reductions = (2, 1, stage.micro_batches, stage.micro_batches)[layout.zero_stage]
    gathers = (0, 1, 1, 2 * stage.micro_batches)[layout.zero_stage]
    bytes_per_weight = reductions * job.recipe.reduced_gradient_bytes + gathers * BYTES_PER_ELEMENT
    exchanges = [
        Exchange("tp", "all_gather", float(tp_gathers * sent.tp)),
        Exchange("cp", "all_gather", float(layer_runs * layout.kv_passes * sent.cp)),
        Exchange("ep", "all_to_all", float(passes * all_to_alls(model) * sent.ep)),
        Exchange("dp", "all_gather", float(bytes_per_weight * weights.shared), over=("cp", "ep", "dp")),
        Exchange("dp", "all_gather", float(bytes_per_weight * weights.experts), over=("cp", "dp")),
        Exchange("pp", "pipeline", float(stage.micro_batches * sent.pp), chunks=int(layout.interleave)),
    ]
    return traffic_matrix(_splits(job, layout), exchanges)


def _splits(job: Job, layout: Layout) -> dict[str, tuple[int, int]]:
    inside = {axis: float(members) for axis, members in in_domain(layout, job.fabric.hb_domain_size).items()}
    ep_inside = min(inside["dp"], float(layout.ep))
    exact = {
        "tp": (inside["tp"], layout.tp / inside["tp"]),
        "cp": (inside["cp"], layout.cp / inside["cp"]),
        "ep": (ep_inside, layout.ep / ep_inside),
        "dp": (inside["dp"] / ep_inside, layout.dp / layout.ep / (inside["dp"] / ep_inside)),
        "pp": (inside["pp"], layout.pp / inside["pp"]),
    }
    splits = {axis: (round(near), round(far)) for axis, (near, far) in exact.items()}
    if not np.allclose(list(exact.values()), list(splits.values())):
        raise InputError(f"The groups of {layout} do not fill the HB domains evenly. Take one from valid_layouts().")
    return splits
