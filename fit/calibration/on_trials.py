"""Calibrating on serving runs and benchmarks."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxsim.costs.calibration import REGIME_FIELDS
from jaxsim.errors import InputError
from jaxsim.fit.calibration.holdout import COMPARED, Fit, fold_method, folds_of, without_each_fold
from jaxsim.fit.calibration.observations import Latencies, Statistics
from jaxsim.fit.calibration.serving import Case, ServingModel, changed_deployment, fields_of
from jaxsim.fit.calibration.solver import Estimate, fit_terms
from jaxsim.fit.calibration.terms import Changes, Term, is_time, term
from jaxsim.fit.validation.predict import Progress
from jaxsim.fit.validation.run import RANKS, STATISTICS, Measurement, Requests
from jaxsim.fit.validation.trials import Trial
from jaxsim.serving import simulate

# Repeats of a benchmark differ by about 1% in speed throughout. Each run gets such a term, which is then dropped.
_RUN_SPREAD = 0.01
_MOST_RUN_TERMS = 64
# What a summary's statistics differ by beyond that, for each of `RANKS`. Its lengths and send times are guesses too.
_NOISE_BY_RANK = {
    "ttft": (0.08, 0.08, 0.12, 0.15, 0.2),
    "tpot": (0.02, 0.02, 0.04, 0.05, 0.08),
    "e2el": (0.03, 0.03, 0.05, 0.06, 0.08),
    "itl": (0.04, 0.02, 0.2, 0.2, 0.2),
}
_NOISE = {"output_throughput": 0.02} | {
    f"{rank}_{latency}_ms": noise
    for latency, noises in _NOISE_BY_RANK.items()
    for rank, noise in zip(RANKS, noises, strict=True)
}


def fit_trials(trials: Sequence[Trial], fields: Sequence[str], units: Sequence[str], progress: Progress) -> Fit:
    """`units` label the trials that are held out together."""
    present = [fields_of(trial.deployment.pools[0].calibration) for trial in trials]  # type: ignore[union-attr]
    shared = [term(field, now=min(each[field] for each in present)) for field in fields]
    factors = tuple(field for field in present[0] if not is_time(field) and field not in REGIME_FIELDS)
    own = [Term(factors, _RUN_SPREAD, str(index)) for index in range(len(trials)) if len(trials) <= _MOST_RUN_TERMS]
    terms = [*shared, *own]

    model, estimate = _fit(trials, terms, "Calibrating", progress)
    fitted = _compared(trials, shared, estimate.changes)
    if len(set(units)) == 1 and all(trial.measured.is_paired for trial in trials):
        early, late = zip(*map(split_in_time, trials), strict=True)
        held_out = pd.DataFrame(columns=COMPARED)
        method = "nothing, since no request had a token in the first half of the run"
        if all(trial.measured.statistics for trial in early):
            held_out = _compared(late, shared, _fit(early, terms, "Calibrating on the first half", progress)[1].changes)
            method = "the requests that finished in the second half, fitting on what was known at half time"
        return Fit(shared, estimate, fitted, held_out, method)
    labels, unit = (units, "setting") if len(set(units)) > 1 else (range(len(trials)), "run")
    folds, parts = folds_of(labels), []
    rows = [len(case.observations.measured) for case in model.cases]
    for done, (left_out, changes) in enumerate(without_each_fold(terms, estimate, folds, rows)):
        progress("Holding out", done, folds.max() + 1)
        parts.append(_compared(list(itertools.compress(trials, left_out)), shared, changes))
    held_out = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COMPARED)
    return Fit(shared, estimate, fitted, held_out, fold_method(labels, unit))


def split_in_time(trial: Trial) -> tuple[Trial, Trial]:
    """What was known at half time, and the requests that finished after it. Both keep the whole load."""
    requests = trial.measured.requests
    assert requests is not None
    early, late = requests.until(requests.half_time_s), requests.only(requests.finish_s > requests.half_time_s)
    return trial._replace(measured=Measurement.of(early)), trial._replace(measured=Measurement.of(late))


def _fit(
    trials: Sequence[Trial], terms: Sequence[Term], stage: str, progress: Progress
) -> tuple[ServingModel, Estimate]:
    cases = [
        Case(trial.deployment, trial.workload, _observations(trial), (str(index),))  # type: ignore[arg-type]
        for index, trial in enumerate(trials)
    ]
    model = ServingModel(cases, terms)
    return model, fit_terms(terms, model, on_step=lambda step: progress(f"{stage}, step {step}", 0, None))


def _observations(trial: Trial) -> Statistics | Latencies:
    statistics, requests, is_paired = trial.measured
    if requests is not None and is_paired:
        return bounded_latencies(requests)
    outputs = np.asarray(trial.workload.output_tokens)
    usable = [name for name in statistics if name in _NOISE and (outputs.max() > 1 or "ttft" in name or "e2el" in name)]
    if not usable:
        raise InputError(f"{trial.id} has no statistic to calibrate on. Give it one of {', '.join(_NOISE)}.")
    return Statistics({name: statistics[name] for name in usable}, _NOISE)


def bounded_latencies(requests: Requests) -> Latencies:
    """A request that was still under way when the watching ended gives a lower bound."""
    known_s, end_s = requests.latencies_s(), requests.watched_until_s
    exact_s = np.stack([known_s["ttft"], known_s["tpot"]])
    bounds_s = np.stack([end_s - requests.sent_s, (end_s - requests.first_token_s) / requests.gaps])
    return Latencies(np.where(np.isnan(exact_s), bounds_s, exact_s), np.isnan(exact_s))


def _compared(trials: Sequence[Trial], shared: Sequence[Term], changes: Changes) -> pd.DataFrame:
    """Exact simulations before and after the shared changes, on the 15 statistics as far as they were measured."""
    rows = []
    for trial in trials:
        assert trial.deployment is not None
        after = changed_deployment(trial.deployment, {each.name: x for each, x in zip(shared, changes, strict=False)})
        old, new = (trial.predicted(simulate(deployment, trial.workload)) for deployment in (trial.deployment, after))
        names = [name for name in STATISTICS if name in old] or list(old)
        rows += [(trial.id, name, trial.measured.statistics[name], old[name], new[name]) for name in names]
    return pd.DataFrame(rows, columns=COMPARED)
