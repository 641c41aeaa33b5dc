"""One tensor-parallel size: which families its rows can train, their fit, and its held-out error."""

import pandas as pd

from jaxsim.costs import AttentionCost, HeldOutError, KernelCosts, MeasuredRange, PrefillAttention, Provenance
from jaxsim.fit.holdout import LEAST_SIZES, affordable_folds, held_out_errors, summarise
from jaxsim.fit.measurements import SIZES, Family, Measurements
from jaxsim.fit.operators import (
    STRAIGHT_FROM_CONTEXT,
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
    spans_contexts,
)
from jaxsim.fit.table import leave_out

_FOLDS = 5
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


def trainable(rows: Measurements, provenance: Provenance) -> Measurements:
    """The families with enough rows. The other rows are counted as left out."""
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
    prefill = fit_prefill(rows["prefill"], form) if "prefill" in rows else None
    if prefill is not None and "chunks" in rows:
        prefill = fit_shared_launch(prefill, rows["chunks"])
    return KernelCosts(
        layer=fit_curve(rows["layer"]) if "layer" in rows else None,
        # It has no GEMM, so no stairs.
        embedding=fit_curve(rows["embedding"], knot_ratio=2) if "embedding" in rows else None,
        head=fit_curve(rows["head"]) if "head" in rows else None,
        attention=_fit_attention(_with_decodes(rows), prefill),
        moe=fit_moe(rows["moe"]) if "moe" in rows else None,
        measured=measured,
    )


def measured_range(rows: Measurements) -> MeasuredRange:
    decodes = _with_decodes(rows)
    tables = {str(family): each for family, each in rows.items()} | {"decodes": decodes}
    if "prefill" in rows and spans_contexts(rows["prefill"]):
        tables["continued"] = rows["prefill"]

    def reach(**column_by_family: str) -> int:
        tops = [
            tables[family][column].max() for family, column in column_by_family.items() if len(tables.get(family, ()))
        ]
        return int(min(tops, default=0))

    return MeasuredRange(
        context=reach(continued="cached", decodes="context_max"),
        step_tokens=reach(prefill="tokens", layer="size"),
        sequences=reach(decodes="decodes", head="size"),
        mixed_decodes=reach(mixed="decodes"),
        unequal_contexts=bool(_is_unequal(decodes).any()),
    )


def cross_validate(rows: Measurements, form: PrefillForm, prefill: pd.Series) -> dict[str, HeldOutError]:
    """By operator. The gate has found the errors of `prefill` already."""
    fitted = fit_prefill(rows["prefill"], form) if "chunks" in rows or "mixed" in rows else None
    errors = {"prefill": prefill} | _decode_errors(_with_decodes(rows), fitted)
    if all(len(errors.get(name, ())) for name in ("prefill", "decode", "mixed")):
        errors["all_attention"] = pd.concat([prefill, errors["decode"], errors["mixed"]])
    if fitted is not None and "chunks" in rows:
        errors["chunks"] = held_out_errors(
            rows["chunks"].assign(tokens=rows["chunks"].lengths.map(sum)),
            "tokens",
            lambda train, test: chunks_s(fit_shared_launch(fitted, train), test),
            _FOLDS,
        )
    curves: dict[str, Family] = {"dense": "layer", "head": "head"}
    for name, family in curves.items():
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
    return {name: summarise(each) for name, each in errors.items() if len(each)}


def _with_decodes(rows: Measurements) -> pd.DataFrame:
    tables = [each for family, each in rows.items() if family in ("decode", "mixed")]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=SIZES["decode"])


def _fit_attention(rows: pd.DataFrame, prefill: PrefillAttention | None) -> AttentionCost:
    alone, beside = rows[rows.tokens == 0], rows[rows.tokens > 0]
    decode = fit_decode(alone) if len(alone) else None
    return AttentionCost(prefill, decode, fit_mixed(beside, prefill) if prefill is not None and len(beside) else None)


def _is_unequal(rows: pd.DataFrame) -> pd.Series:
    return rows.context_sum < rows.decodes * rows.context_max


def _decode_errors(rows: pd.DataFrame, prefill: PrefillAttention | None) -> dict[str, pd.Series]:
    unequal, mixed = _is_unequal(rows), rows.tokens > 0
    # Each fold must leave both kinds of row a slope, which one kind's few contexts could deny.
    if rows.empty or (rows.context_max.rank(method="dense") % _FOLDS).groupby(mixed).nunique().min() < LEAST_SIZES:
        return {}
    errors = held_out_errors(
        rows, "context_max", lambda train, test: _fit_attention(train, prefill)(attention_work(test)), _FOLDS
    )
    return {
        "decode": errors[~unequal & ~mixed],
        "long_decode": errors[~unequal & ~mixed & (rows.context_max >= STRAIGHT_FROM_CONTEXT)],
        "mixed": errors[~unequal & mixed],
        "skew": errors[unequal],
    }
