"""From a profile to a cost file's contents."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import pandas as pd

from jaxsim.costs import Costs, HeldOutError, KernelCosts, MeasuredRange, MoeCost
from jaxsim.errors import InputError
from jaxsim.fit.holdout import held_out_errors, summarise
from jaxsim.fit.llmservingsim import read_profiles
from jaxsim.fit.measurements import Measurements, Profile
from jaxsim.fit.operators import (
    STRAIGHT_FROM_CONTEXT,
    PrefillForm,
    attention_work,
    columns,
    fit_attention,
    fit_curve,
    fit_moe,
    fit_prefill,
)
from jaxsim.specs import ModelShape, load_model

_FOLDS = 5


def fit_profile(
    paths: str | Path | Sequence[str | Path],
    model: ModelShape | str | Path | None = None,
    *,
    gpu_memory_bytes: int | None = None,
    prefill_form: PrefillForm = "ramps",
    use_skew: bool | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Costs:
    """Fit the profiles of one model on one GPU. The result's `held_out` holds the cross-validated errors.

    `model` defaults to the one that the profile names. `gpu_memory_bytes` is needed for a GPU that is not built in.
    `use_skew` says whether to fit batches of unequal contexts; by default the profile's manifest decides.
    `progress` is told of each stage as it starts.
    """
    folders = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    if not folders:
        raise InputError("Give at least one profile folder.")
    if prefill_form not in get_args(PrefillForm):
        raise InputError(f"Unknown prefill form {prefill_form!r}. Choose {' or '.join(get_args(PrefillForm))}.")
    progress("Reading the profile")
    shape = load_model(model) if isinstance(model, str | Path) else model
    profile = read_profiles(folders, shape, gpu_memory_bytes, use_skew)

    by_degree, held_out = {}, {}
    for degree, rows in profile.by_degree.items():
        progress(f"TP {degree}: fitting {len(rows.attention):,} attention rows and the other operators")
        by_degree[degree] = _fit_kernels(rows, _fit_moe_shard(profile, degree), prefill_form)
        progress(f"TP {degree}: refitting with sizes held out")
        held_out[degree] = _cross_validate(rows, by_degree[degree], prefill_form)
    return Costs(profile.model, profile.gpu, profile.provenance, held_out, by_degree)


def _fit_moe_shard(profile: Profile, degree: int) -> MoeCost | None:
    """From this degree's rows, or else from those of the largest degree that divides it."""
    if not profile.model.experts:
        return None
    for source, rows in reversed(profile.by_degree.items()):
        if rows.moe is not None and degree % source == 0:
            if source != degree:
                profile.provenance.notes.append(
                    f"TP {degree} has no MoE rows. It is derived from TP {source}, "
                    f"as 1/{degree // source} of the weights and arithmetic."
                )
            return dataclasses.replace(fit_moe(rows.moe), shards=degree // source)
    raise InputError(f"{profile.model.name} has experts, but there is no moe.csv in tp{degree} or a size dividing it.")


def _fit_kernels(rows: Measurements, moe: MoeCost | None, form: PrefillForm) -> KernelCosts:
    prefills, decodes = rows.attention.query("decodes == 0"), rows.attention.query("decodes > 0")
    return KernelCosts(
        layer=fit_curve(rows.layer),
        embedding=fit_curve(rows.embedding, knot_ratio=2),  # It has no GEMM, so no stairs.
        head=fit_curve(rows.head),
        attention=fit_attention(decodes, fit_prefill(prefills, form)),
        moe=moe,
        measured=MeasuredRange(
            context=int(min(prefills.cached.max(), decodes.context_max.max())),
            step_tokens=int(min(prefills.tokens.max(), rows.layer["size"].max())),
            sequences=int(min(decodes.decodes.max(), rows.head["size"].max())),
            mixed_decodes=int(decodes.decodes[decodes.tokens > 0].max()),
            unequal_contexts=bool(_is_unequal(decodes).any()),
        ),
    )


def _is_unequal(rows: pd.DataFrame) -> pd.Series:
    return rows.context_sum < rows.decodes * rows.context_max


def _cross_validate(rows: Measurements, kernels: KernelCosts, form: PrefillForm) -> dict[str, HeldOutError]:
    prefills, decodes = rows.attention.query("decodes == 0"), rows.attention.query("decodes > 0")
    prefill = held_out_errors(
        prefills, "cached", lambda train, test: fit_prefill(train, form)(*columns(test, "tokens", "cached"))
    )
    decode = pd.Series(dtype=float)
    # Each fold must leave both kinds of row a slope, which one kind's few contexts could deny.
    folds = decodes.context_max.rank(method="dense") % _FOLDS
    if folds.groupby(decodes.tokens > 0).nunique().min() >= 3:
        decode = held_out_errors(
            decodes,
            "context_max",
            lambda train, test: fit_attention(train, kernels.attention.prefill)(attention_work(test)),
            _FOLDS,
        )
    scored = decodes.loc[decode.index]
    unequal, mixed = _is_unequal(scored), scored.tokens > 0
    errors = {
        "prefill": prefill,
        "decode": decode[~unequal & ~mixed],
        "long_decode": decode[~unequal & ~mixed & (scored.context_max >= STRAIGHT_FROM_CONTEXT)],
        "mixed": decode[~unequal & mixed],
        "all_attention": pd.concat([prefill, decode[~unequal]]) if len(prefill) and len(decode) else decode[:0],
        "skew": decode[unequal],
    }
    for name, curve_rows in (("dense", rows.layer), ("head", rows.head)):
        errors[name] = held_out_errors(
            curve_rows, "size", lambda train, test: fit_curve(train)(*columns(test, "size")), _FOLDS
        )
    if rows.moe is not None:
        errors["moe"] = held_out_errors(
            rows.moe, "assignments", lambda train, test: fit_moe(train)(*columns(test, "assignments", "experts"))
        )
    return {name: summarise(each) for name, each in errors.items() if len(each)}
