"""From a profile to a cost file's contents."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from jaxsim.costs import Costs, KernelCosts, Provenance
from jaxsim.costs.pack import GpuPack
from jaxsim.errors import InputError
from jaxsim.fit.gate import Gate, profile_gate
from jaxsim.fit.kernels import cross_validate, fit_kernels, measured_range, trainable
from jaxsim.fit.measurements import Profile
from jaxsim.fit.network import with_measured_nic, with_unmeasured_messages
from jaxsim.fit.operators import PrefillForm
from jaxsim.fit.over_pack import with_contexts, without_launch
from jaxsim.fit.pack import fit_pack
from jaxsim.fit.sources import Paths, read_profile
from jaxsim.specs import Gpu, ModelShape, Parallelism
from jaxsim.step import Shard, hardware_of

Progress = Callable[[str], None]


def fit_profile(
    paths: Paths,
    model: ModelShape | str | Path | None = None,
    gpu: Gpu | str | Path | None = None,
    *,
    prefill_form: PrefillForm = "ramps",
    use_skew: bool | None = None,
    keep_launch: bool = False,
) -> Costs:
    """`read_profile`, `profile_gate` and `fit_costs` in turn."""
    profile = read_profile(paths, model, gpu, use_skew=use_skew)
    return fit_costs(profile, profile_gate(profile, prefill_form), keep_launch=keep_launch)


def fit_costs(profile: Profile, gate: Gate, *, keep_launch: bool = False, progress: Progress = lambda _: None) -> Costs:
    """Fit what was measured, in the gate's prefill form and whatever its verdict. The pack supplies the rest.

    `keep_launch` leaves the CPU's launch overhead in rows that were timed with it. `progress` is told of each stage.
    """
    provenance = copy.deepcopy(profile.provenance)
    gpu, pack = _fit_gpu(profile, provenance, progress)
    by_degree, held_out = {}, {}
    for degree, rows in profile.by_degree.items():
        if profile.model is not None and (rows := trainable(rows, provenance)):
            progress(f"TP {degree}: fitting {sum(map(len, rows.values())):,} rows, and again with sizes held out")
            shard = Shard(profile.model, Parallelism(degree), KernelCosts(), hardware_of(gpu, pack))
            completed = rows if keep_launch else without_launch(rows, shard, provenance.notes)
            completed = with_contexts(completed, shard, provenance.notes)
            by_degree[degree] = fit_kernels(completed, gate.form, measured_range(rows))
            held_out[degree] = cross_validate(rows, gate.form, gate.by_degree[degree].errors)
    if not by_degree and pack is None and gpu is profile.gpu:
        reasons = "".join(f" {name}: {count:,} rows." for name, count in provenance.unusable_rows.items())
        raise InputError(f"No row can be fitted.{reasons} Check the GPU and the units, or profile more sizes.")
    by_degree = {degree: _with_moe_shard(by_degree, degree, provenance) for degree in by_degree}
    return Costs(profile.model if by_degree else None, gpu, provenance, held_out, by_degree, pack)


def _fit_gpu(profile: Profile, provenance: Provenance, progress: Progress) -> tuple[Gpu, GpuPack | None]:
    """What serves every model: the NIC, and the pack if any of it was measured."""
    gpu, tables = profile.gpu, profile.collectives
    if across := [rows[rows.nodes > 1] for rows in tables.values() if (rows.nodes > 1).any()]:
        gpu = with_measured_nic(gpu, pd.concat(across, ignore_index=True), provenance)
    inside = {file: rows[rows.nodes == 1] for file, rows in tables.items() if (rows.nodes == 1).any()}
    if not (inside or profile.shape_files):
        return gpu, None
    base = hardware_of(gpu).source
    pack = fit_pack(
        profile.shape_files,
        gpu,
        base,
        collective_tables=inside,
        progress=lambda part: progress(f"Fitting {part}"),
    )
    if inside:
        pack = with_unmeasured_messages(pack, base.scaled_to(pack.spec), provenance.notes)
    theirs = pack.record.provenance
    provenance.profiles.extend(theirs.profiles)
    provenance.sha256.update(theirs.sha256)
    provenance.unusable_rows.update(theirs.unusable_rows)
    provenance.notes.extend(theirs.notes)
    return gpu, pack


def _with_moe_shard(by_degree: dict[int, KernelCosts], degree: int, provenance: Provenance) -> KernelCosts:
    """A size without MoE rows takes those of the largest size that divides it."""
    for source, kernels in reversed(by_degree.items()):
        if kernels.moe is not None and degree % source == 0:
            if source != degree:
                provenance.notes.append(
                    f"TP {degree} has no MoE rows. It is derived from TP {source}, "
                    f"as 1/{degree // source} of the weights and arithmetic."
                )
            return dataclasses.replace(by_degree[degree], moe=dataclasses.replace(kernels.moe, shards=degree // source))
    return by_degree[degree]
