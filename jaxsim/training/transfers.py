"""How long each of a layout's collectives and sends takes on the fabric."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.specs import BYTES_PER_ELEMENT, ModelShape
from jaxsim.topology import Fabric, Group, collective_s, send_s
from jaxsim.training.job import Job
from jaxsim.training.layer import Sizes
from jaxsim.training.layout import AXES, Layout, at_most, in_domain
from jaxsim.training.memory import Weights
from jaxsim.training.stage import PerLayout, Stage

# These are the same for every model and recipe, so all share their traces and compilations.
_collective_s, _send_s = jax.jit(collective_s, static_argnames="kind"), jax.jit(send_s)


class Transfers(NamedTuple):
    # Of one tensor of a micro-batch.
    tp_all_reduce_s: PerLayout
    tp_scatter_s: PerLayout
    tp_gather_s: PerLayout
    cp_gather_s: PerLayout
    ep_all_to_all_s: PerLayout
    pp_hop_s: PerLayout  # The slowest from a stage to the next, which paces a full pipeline.
    pp_traversal_s: PerLayout  # All those from the first stage to the last.
    # Of a stage's gradients or weights: at once, or layer by layer.
    dp_all_reduce_s: PerLayout
    dp_scatter_s: PerLayout
    dp_gather_s: PerLayout
    dp_layer_scatters_s: PerLayout
    dp_layer_gathers_s: PerLayout
    embedding_s: PerLayout  # The first and last stages sum their gradients of a tied table.


class _Call(NamedTuple):
    field: str  # Of `Transfers`, which it adds to.
    kind: str
    tensor_bytes: PerLayout
    group: Group
    pieces: PerLayout | float = 1.0


class Messages(NamedTuple):
    """Bytes in one collective or send of a micro-batch."""

    tp: PerLayout
    cp: PerLayout
    ep: PerLayout
    pp: PerLayout


def messages(model: ModelShape, layout: Layout, stage: Stage, sizes: Sizes) -> Messages:
    activation_bytes = stage.tokens * model.hidden_size * BYTES_PER_ELEMENT
    shard_bytes, kv_bytes = activation_bytes / layout.tp, stage.tokens * layout.cp * sizes.kv_width * BYTES_PER_ELEMENT
    return Messages(activation_bytes, kv_bytes, shard_bytes * model.experts_per_token, shard_bytes)


def tp_tensors(model: ModelShape, layout: Layout) -> PerLayout:
    """In a pass through a layer: one for attention, and one for the MLP or for each copy that came by all-to-all."""
    return 2 + (layout.ep > 1) * (model.experts_per_token - 1) * model.moe_layers / model.layers


def all_to_alls(model: ModelShape) -> float:
    """In a pass through an average layer: to the experts, and back."""
    return 2 * model.moe_layers / model.layers


def transfers_of(
    job: Job, layout: Layout, stage: Stage, sizes: Sizes, weights: Weights, stacked: bool = True
) -> Transfers:
    """`stacked` traces less. Without it the code runs faster, and the compiler can drop a transfer that is not used."""
    model, groups, gradient_bytes = job.model, _groups(job.fabric, layout), job.recipe.reduced_gradient_bytes
    sent = messages(model, layout, stage, sizes)
    calls = [
        _Call("tp_all_reduce_s", "all_reduce", sent.tp, groups["tp"]),
        _Call("tp_scatter_s", "reduce_scatter", sent.tp, groups["tp"]),
        _Call("tp_gather_s", "all_gather", sent.tp, groups["tp"]),
        _Call("cp_gather_s", "all_gather", sent.cp, groups["cp"]),
    ]
    copies = [(weights.shared, groups["copies"])]
    if model.experts:
        calls.append(_Call("ep_all_to_all_s", "all_to_all", sent.ep, groups["ep"]))
        copies.append((weights.experts, groups["expert_copies"]))
    for count, group in copies:
        calls += [
            _Call("dp_all_reduce_s", "all_reduce", count * gradient_bytes, group),
            _Call("dp_scatter_s", "reduce_scatter", count * gradient_bytes, group),
            _Call("dp_gather_s", "all_gather", count * BYTES_PER_ELEMENT, group),
            _Call("dp_layer_scatters_s", "reduce_scatter", count * gradient_bytes, group, stage.layers),
            _Call("dp_layer_gathers_s", "all_gather", count * BYTES_PER_ELEMENT, group, stage.layers),
        ]
    times_s = dict.fromkeys(Transfers._fields, jnp.zeros_like(sent.tp))
    for call, time_s in _priced(job.fabric, calls) if stacked else [_priced(job.fabric, [call])[0] for call in calls]:
        times_s[call.field] += time_s

    # Stages run back and forth through the domains, so that each leaves its domain on the rail where the next begins.
    pipeline = groups["pp"]
    crossings, table_bytes = pipeline.domains - 1, sizes.head_weights * gradient_bytes
    near_s, far_s, table_s = _send_s(
        job.fabric,
        jnp.stack([sent.pp, sent.pp, table_bytes]),
        jnp.stack([0 * crossings, pipeline.domain_stride, crossings * pipeline.domain_stride]),
    )
    is_piped = layout.pp > 1
    times_s["pp_hop_s"] = is_piped * (near_s + at_most(crossings, 1) * (far_s - near_s))
    times_s["pp_traversal_s"] = crossings * far_s + (layout.pp - 1 - crossings) * near_s
    times_s["embedding_s"] = is_piped * table_s * (model.tied_embeddings and not job.assumptions.layers_only)
    return Transfers(**{name: time_s * job.scale.collective for name, time_s in times_s.items()})


def _priced(fabric: Fabric, calls: list[_Call]) -> list[tuple[_Call, PerLayout]]:
    """The calls of each kind are stacked, so that its formula is traced and compiled once."""
    priced = []
    for kind in dict.fromkeys(call.kind for call in calls):
        alike = [call for call in calls if call.kind == kind]
        rows = [(c.tensor_bytes / c.pieces, c.group.per_domain, c.group.domains, c.group.domain_stride) for c in alike]
        tensor_bytes, *placement = map(jnp.stack, zip(*rows, strict=True))
        times_s = _collective_s(fabric, kind, tensor_bytes, Group(*placement))
        priced += [(call, call.pieces * time_s) for call, time_s in zip(alike, times_s, strict=True)]
    return priced


def _groups(fabric: Fabric, layout: Layout) -> dict[str, Group]:
    """Domains, like the GPUs inside one, are numbered in the order of `AXES`."""
    inside, groups, stride = in_domain(layout, fabric.hb_domain_size), {}, jnp.ones_like(layout.tp)
    for axis in AXES:
        groups[axis] = Group(inside[axis], getattr(layout, axis) / inside[axis], stride)
        stride = stride * groups[axis].domains
    cp, dp = groups["cp"], groups["dp"]
    copies = Group(cp.per_domain * dp.per_domain, cp.domains * dp.domains, cp.domain_stride)
    ep_inside = at_most(dp.per_domain, layout.ep)
    ep = Group(ep_inside, layout.ep / ep_inside, dp.domain_stride)
    rest = Group(copies.per_domain / ep.per_domain, copies.domains / ep.domains, copies.domain_stride * ep.domains)
    return groups | {"copies": copies, "ep": ep, "expert_copies": rest}
