"""Fitting one model's kernels at one tensor-parallel size, and finding their held-out errors."""

from collections.abc import Mapping

import pandas as pd

from jaxsim.costs import AttentionCost, HeldOutError, KernelCosts, MeasuredRange, PrefillAttention, Provenance
from jaxsim.fit.holdout import LEAST_SIZES, affordable_folds, held_out_errors, summarise
from jaxsim.fit.kernels.operators import (
    PrefillForm,
    attention_work,
    chunks_s,
    columns,
    fit_curve,
    fit_decode,
    fit_mixed,
    fit_moe,
    fit_prefill,
    fit_shared_launch,
    has_long_contexts,
    has_unequal_contexts,
    spans_contexts,
)
from jaxsim.fit.profiles.base import SIZES, Family, Measurements
from jaxsim.fit.table import leave_out

_FOLDS = 5
_EMBEDDING_KNOT_RATIO = 2.0  # It has no GEMM, so no stairs.
# The distinct values that a family needs, by column, to stand in for the pack at every size.
_NEEDED: dict[Family, dict[str, int]] = {
    "layer": {"size": LEAST_SIZES},
    "embedding": {"size": LEAST_SIZES},
    "head": {"size": LEAST_SIZES},
    "prefill": {"tokens": LEAST_SIZES},
    "chunks": {},
    "decode": {"decodes": LEAST_SIZES, "context_max": 2},
    "mixed": {"decodes": LEAST_SIZES, "context_max": 2},
    "moe": {"assignments": LEAST_SIZES},
}
_CURVES: Mapping[str, Family] = {"dense": "layer", "head": "head"}  # By the name of their held-out error.


def trainable(rows: Measurements, provenance: Provenance) -> Measurements:
    """The families with enough rows to fit. The other rows are counted as left out."""
    kept = {
        family: each
        for family, each in rows.items()
        if all(each[column].nunique() >= least for column, least in _NEEDED[family].items())
    }
    for family, each in rows.items():
        if family not in kept:
            leave_out(each, f"too few different sizes to fit the {family} term", provenance)
        elif family in ("chunks", "mixed") and "prefill" not in kept:
            leave_out(kept.pop(family), f"the {family} term needs single-request prefills too", provenance)
    return kept


def fit_kernels(rows: Measurements, form: PrefillForm, measured: MeasuredRange) -> KernelCosts:
    """Fit every family that has rows."""
    prefill = fit_prefill(rows["prefill"], form) if "prefill" in rows else None
    if prefill is not None and "chunks" in rows:
        prefill = fit_shared_launch(prefill, rows["chunks"])
    return KernelCosts(
        layer=fit_curve(rows["layer"]) if "layer" in rows else None,
        embedding=fit_curve(rows["embedding"], _EMBEDDING_KNOT_RATIO) if "embedding" in rows else None,
        head=fit_curve(rows["head"]) if "head" in rows else None,
        attention=_fit_attention(_steps_with_decodes(rows), prefill),
        moe=fit_moe(rows["moe"]) if "moe" in rows else None,
        measured=measured,
    )


def measured_range(rows: Measurements) -> MeasuredRange:
    """The largest sizes that every family concerned was measured at."""
    decodes = _steps_with_decodes(rows)

    def column(family: Family, name: str) -> pd.Series:
        return rows[family][name] if family in rows else pd.Series()

    def reach(*measured: pd.Series) -> int:
        return int(min((sizes.max() for sizes in measured if len(sizes)), default=0))

    contexts = [decodes.context_max]
    if "prefill" in rows and spans_contexts(rows["prefill"]):
        contexts.append(rows["prefill"].cached)
    return MeasuredRange(
        context=reach(*contexts),
        step_tokens=reach(column("prefill", "tokens"), column("layer", "size")),
        sequences=reach(decodes.decodes, column("head", "size")),
        mixed_decodes=reach(column("mixed", "decodes")),
        unequal_contexts=bool(has_unequal_contexts(decodes).any()),
    )


def cross_validate(rows: Measurements, form: PrefillForm, prefill_errors: pd.Series) -> dict[str, HeldOutError]:
    """The held-out error of each kind of row. Every fold's fit starts again, knots included.

    The gate has already found the `prefill_errors`.
    """
    prefill = fit_prefill(rows["prefill"], form) if "chunks" in rows or "mixed" in rows else None
    errors = {"prefill": prefill_errors} | _decode_errors(_steps_with_decodes(rows), prefill)
    if all(len(errors.get(name, ())) for name in ("prefill", "decode", "mixed")):
        errors["all_attention"] = pd.concat([prefill_errors, errors["decode"], errors["mixed"]])
    if prefill is not None and "chunks" in rows:
        errors["chunks"] = held_out_errors(
            rows["chunks"].assign(tokens=rows["chunks"].lengths.map(sum)),
            "tokens",
            lambda train, test: chunks_s(fit_shared_launch(prefill, train), test),
            _FOLDS,
        )
    for name, family in _CURVES.items():
        if family in rows:
            errors[name] = held_out_errors(
                rows[family], "size", lambda train, test: fit_curve(train)(*columns(test, "size")), _FOLDS
            )
    if "moe" in rows:
        errors["moe"] = held_out_errors(
            rows["moe"],
            "assignments",
            lambda train, test: fit_moe(train)(*columns(test, "assignments", "experts")),
            affordable_folds(rows["moe"].assignments),
        )
    return {name: summarise(each).for_cost_file() for name, each in errors.items() if len(each)}


def _steps_with_decodes(rows: Measurements) -> pd.DataFrame:
    tables = [each for family, each in rows.items() if family in ("decode", "mixed")]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=SIZES["decode"])


def _fit_attention(steps: pd.DataFrame, prefill: PrefillAttention | None) -> AttentionCost:
    alone, beside_chunk = steps[steps.tokens == 0], steps[steps.tokens > 0]
    return AttentionCost(
        prefill=prefill,
        decode=fit_decode(alone) if len(alone) else None,
        mixed=fit_mixed(beside_chunk, prefill) if prefill is not None and len(beside_chunk) else None,
    )


def _decode_errors(steps: pd.DataFrame, prefill: PrefillAttention | None) -> dict[str, pd.Series]:
    """Held-out errors of the steps with decodes, by kind, with whole contexts held out."""
    if steps.empty:
        return {}
    is_unequal, is_mixed = has_unequal_contexts(steps), steps.tokens > 0
    # Each fold must leave both kinds of row a slope, which one kind's few contexts could deny.
    fold = steps.context_max.rank(method="dense") % _FOLDS
    if fold.groupby(is_mixed).nunique().min() < LEAST_SIZES:
        return {}
    errors = held_out_errors(
        steps, "context_max", lambda train, test: _fit_attention(train, prefill)(attention_work(test)), _FOLDS
    )
    return {
        "decode": errors[~is_unequal & ~is_mixed],
        "long_decode": errors[~is_unequal & ~is_mixed & has_long_contexts(steps)],
        "mixed": errors[~is_unequal & is_mixed],
        "skew": errors[is_unequal],
    }
