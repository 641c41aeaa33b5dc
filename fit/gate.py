"""The profile gate: whether a profile's single-request prefill rows give a model that can be trusted between them."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from jaxsim.costs import HeldOutError, PrefillAttention
from jaxsim.fit.holdout import LEAST_SIZES, Predictor, affordable_folds, held_out_errors, summarise
from jaxsim.fit.measurements import Profile
from jaxsim.fit.operators import PrefillForm, columns, fit_prefill, spans_contexts

MOST_PERCENT = 5.0

Verdict = Literal["pass", "fail", "too few contexts"]

_BEYOND = 4  # How many times past the largest measured sizes the shape is checked.


@dataclass(frozen=True, eq=False)
class DegreeGate:
    """One tensor-parallel size. Errors are absolute and relative. What there are too few rows for is None."""

    contexts: int
    grid_percent: float | None = None  # On the rows that were fitted.
    monotone_in_q: bool | None = None
    monotone_in_kv: bool | None = None
    non_negative: bool | None = None
    folds: int = 0  # As many as `contexts` if each was left out alone.
    errors: pd.Series = field(default_factory=lambda: pd.Series(dtype=float), repr=False)  # Held out, row by row.

    @property
    def held_out(self) -> HeldOutError | None:
        return summarise(self.errors) if len(self.errors) else None

    @property
    def verdict(self) -> Verdict:
        if self.held_out is None:
            return "too few contexts"
        is_sound = self.monotone_in_q and self.monotone_in_kv and self.non_negative
        return "pass" if is_sound and self.held_out.mean_percent <= MOST_PERCENT else "fail"


@dataclass(frozen=True)
class Gate:
    form: PrefillForm
    by_degree: dict[int, DegreeGate]

    @property
    def verdict(self) -> Verdict:
        """A pass needs one at every tensor-parallel size."""
        verdicts = {each.verdict for each in self.by_degree.values()}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "too few contexts"


def profile_gate(profile: Profile, form: PrefillForm = "ramps", *, singly: bool = False) -> Gate:
    """Judge the times as they were measured. With `singly`, each context is left out alone, however many there are."""
    return Gate(form, {degree: _judge(rows.get("prefill"), form, singly) for degree, rows in profile.by_degree.items()})


def prefill_predictor(form: PrefillForm) -> Predictor:
    return lambda train, test: fit_prefill(train, form)(*columns(test, "tokens", "cached"))


def has_enough_contexts(rows: pd.DataFrame) -> bool:
    return rows.cached.nunique() >= LEAST_SIZES and spans_contexts(rows)


def _judge(rows: pd.DataFrame | None, form: PrefillForm, singly: bool) -> DegreeGate:
    if rows is None:
        return DegreeGate(contexts=0)
    prefill, contexts = fit_prefill(rows, form), rows.cached.nunique()
    grid = summarise(np.asarray(prefill(*columns(rows, "tokens", "cached"))) / rows.time_s - 1)
    gate = DegreeGate(contexts, grid.mean_percent, *shape_checks(prefill, rows))
    if not has_enough_contexts(rows):
        return gate
    folds = contexts if singly else affordable_folds(rows.cached)
    return replace(gate, folds=folds, errors=held_out_errors(rows, "cached", prefill_predictor(form), folds))


def shape_checks(prefill: PrefillAttention, rows: pd.DataFrame) -> tuple[bool, bool, bool]:
    """Monotone in q, monotone in KV, and non-negative: at the measured sizes, between them and beyond."""
    tokens, cached = (
        np.union1d(sizes, np.geomspace(1, _BEYOND * max(sizes.max(), 1), 100).round())
        for sizes in columns(rows, "tokens", "cached")
    )
    times_s = np.asarray(prefill(tokens[:, None], cached))
    rounding_s = 1e-12 * abs(times_s).max()
    in_q, in_kv = (bool((np.diff(times_s, axis=axis) >= -rounding_s).all()) for axis in (0, 1))
    return in_q, in_kv, bool((times_s >= 0).all())
