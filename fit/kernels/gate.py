"""The profile gate: whether a profile's single-request prefill rows give a model that can be trusted between them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxsim.costs import HeldOutError
from jaxsim.fit.holdout import LEAST_SIZES, Predictor, affordable_folds, held_out_errors, summarise
from jaxsim.fit.kernels.operators import PrefillForm, columns, fit_prefill, spans_contexts
from jaxsim.fit.profiles.base import Profile

MOST_PERCENT = 5.0  # Of mean absolute error on held-out contexts, for a pass.

GateVerdict = Literal["pass", "fail", "too few contexts"]

_CHECKED_BEYOND = 4  # How many times past the largest measured sizes the shape is checked.
_CHECKED_SIZES = 100
_ROUNDING = 1e-12  # Of the longest time. A smaller fall is no fall.


@dataclass(frozen=True, eq=False)
class DegreeGate:
    """The gate at one tensor-parallel size. What there are too few rows to tell is None.

    Attributes:
        contexts: The distinct numbers of cached tokens in the prefill rows.
        grid_percent: The mean absolute error on the rows that were fitted, in percent.
        monotone_in_q: Whether the fitted time never falls as the chunk grows.
        monotone_in_kv: Whether it never falls as the cached tokens grow.
        non_negative: Whether it is never below 0.
        folds: The groups in which contexts were held out. As many as `contexts` if each was left out alone.
        errors: Each row's relative error when its context was held out, where 0.05 is 5%.
    """

    contexts: int
    grid_percent: float | None = None
    monotone_in_q: bool | None = None
    monotone_in_kv: bool | None = None
    non_negative: bool | None = None
    folds: int = 0
    errors: pd.Series = field(default_factory=lambda: pd.Series(dtype=float), repr=False)

    @property
    def held_out(self) -> HeldOutError | None:
        """The mean, p90 and worst of `errors`, in percent."""
        return summarise(self.errors).for_cost_file() if len(self.errors) else None

    @property
    def verdict(self) -> GateVerdict:
        """A pass needs a monotone, non-negative fit whose mean held-out error is at most 5%."""
        if self.held_out is None:
            return "too few contexts"
        is_sound = self.monotone_in_q and self.monotone_in_kv and self.non_negative
        return "pass" if is_sound and self.held_out.mean_percent <= MOST_PERCENT else "fail"


@dataclass(frozen=True)
class Gate:
    """The judgement of a profile's prefill rows, as `profile_gate` returns it.

    Attributes:
        form: The form of prefill attention that was judged, "ramps" or "reference". `fit_costs` fits the same.
        by_degree: By tensor-parallel size, the `verdict`, the `held_out` error and the checks of the fit's shape.
    """

    form: PrefillForm
    by_degree: dict[int, DegreeGate]

    @property
    def verdict(self) -> GateVerdict:
        """One of "pass", "fail" and "too few contexts". A pass needs one at every tensor-parallel size."""
        verdicts = {each.verdict for each in self.by_degree.values()}
        if "fail" in verdicts:
            return "fail"
        return "pass" if verdicts == {"pass"} else "too few contexts"


class ShapeChecks(NamedTuple):
    """The fields of `DegreeGate` of these names."""

    monotone_in_q: bool
    monotone_in_kv: bool
    non_negative: bool


def profile_gate(profile: Profile, form: PrefillForm = "ramps", *, singly: bool = False) -> Gate:
    """Judge whether a fit to a profile's prefill rows holds at contexts that it has not seen.

    The times are judged as they were measured, with any launch overhead.

    Args:
        profile: From `read_profile`.
        form: The form of prefill attention: "ramps" (the default), or the stiffer "reference", which is
            `base(q) + KV·(a + b·q)`.
        singly: Leave out each context alone, however many there are. By default, more than 24 contexts are left out
            in 8 groups.

    Returns:
        The verdict, and the errors at each tensor-parallel size.
    """
    return Gate(form, {degree: _judge(rows.get("prefill"), form, singly) for degree, rows in profile.by_degree.items()})


def prefill_predictor(form: PrefillForm) -> Predictor:
    """Fits prefill attention in this form to the training rows, and predicts the test rows' times."""
    return lambda train, test: fit_prefill(train, form)(*columns(test, "tokens", "cached"))


def has_enough_contexts(rows: pd.DataFrame) -> bool:
    """Whether contexts can be held out of these prefill rows."""
    return rows.cached.nunique() >= LEAST_SIZES and spans_contexts(rows)


def shape_checks(prefill_s: Callable[[np.ndarray, np.ndarray], Any], rows: pd.DataFrame) -> ShapeChecks:
    """Check `prefill_s(tokens, cached)` at the sizes of the rows, between them and beyond."""
    tokens, cached = (
        np.union1d(sizes, np.geomspace(1, _CHECKED_BEYOND * max(sizes.max(), 1), _CHECKED_SIZES).round())
        for sizes in columns(rows, "tokens", "cached")
    )
    times_s = np.asarray(prefill_s(tokens[:, None], cached[None, :]))
    rounding_s = _ROUNDING * abs(times_s).max()
    return ShapeChecks(
        monotone_in_q=bool((np.diff(times_s, axis=0) >= -rounding_s).all()),
        monotone_in_kv=bool((np.diff(times_s, axis=1) >= -rounding_s).all()),
        non_negative=bool((times_s >= 0).all()),
    )


def _judge(rows: pd.DataFrame | None, form: PrefillForm, singly: bool) -> DegreeGate:
    if rows is None:
        return DegreeGate(contexts=0)
    prefill, contexts = fit_prefill(rows, form), rows.cached.nunique()
    on_grid = summarise(np.asarray(prefill(*columns(rows, "tokens", "cached"))) / rows.time_s - 1)
    gate = DegreeGate(contexts, on_grid.mean_percent, **shape_checks(prefill, rows)._asdict())
    if not has_enough_contexts(rows):
        return gate
    folds = contexts if singly else affordable_folds(rows.cached)
    return replace(gate, folds=folds, errors=held_out_errors(rows, "cached", prefill_predictor(form), folds))
