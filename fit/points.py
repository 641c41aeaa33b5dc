"""Fitting the shipped calibration to a table of benchmarks, and finding the error to expect from it.

`python -m jaxsim.fit.points TABLE` writes it again.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from jaxsim.costs import Calibration
from jaxsim.costs.servers import (
    EVERY_HOST,
    OLD_ENGINE,
    SERVERS_FILE,
    ErrorSpread,
    GroupKind,
    ServerFit,
    ServerGroup,
    groups_of,
    save_server_fit,
)
from jaxsim.errors import InputError
from jaxsim.fit.calibration.cross_validation import Reweighted, cross_validate
from jaxsim.fit.calibration.serving_model import ServingModel
from jaxsim.fit.calibration.solver import Estimate, Model, Noise, Rows, fit_terms
from jaxsim.fit.calibration.terms import Changes, Term, is_time
from jaxsim.fit.observation import Observation
from jaxsim.fit.prediction import predict, set_up_all
from jaxsim.fit.prediction.benchmarks import ran_on_old_engine, row_digest
from jaxsim.fit.prediction.comparison import Prediction, comparison_rows, error_summary
from jaxsim.fit.prediction.setups import ServingSetup
from jaxsim.fit.readers.benchmark_table import LOAD, METRICS, read_benchmark_table

# Where the fit starts, and the prior's mean. The first is a floor, which has no slope at 0.
_START = {"eager_layer_s": 4e-4, "front_end_s": 5e-3, "front_end_token_s": 2e-6}
_ALL_REDUCE = dict.fromkeys(("all_reduce_latency", "small_all_reduce", "large_all_reduce"), 0.3)
_ATTENTION = dict.fromkeys(("decode_attention", "attention_launch"), 0.2)
# Async scheduling hides the host behind the GPU, so what shows of it in short steps does not carry to slower GPUs.
_UNHIDDEN_HOST = {"step_s": 3e-4, "sequence_s": 5e-6}
# The terms of each kind of group, with their priors' standard deviations: of a factor's logarithm, or in seconds.
# A narrow group has only what it adds to the wider ones, and so is drawn towards them.
_SPREADS: dict[GroupKind, dict[str, float]] = {
    "host": {"front_end_s": 1e-2, "front_end_token_s": 3e-6, "eager_layer_s": 3e-4},
    "kernels": {
        **{"dense": 0.1, "large_dense": 0.2, "moe_launch": 0.4, "prefill_attention": 0.2},
        **_UNHIDDEN_HOST,
        **_ATTENTION,
        **_ALL_REDUCE,
    },
    "family": {"eager_layer_s": 1e-4, **_ATTENTION, **_ALL_REDUCE},
    "KV": {"decode_attention": 0.15},
    "GEMM": {"dense": 0.05, "large_dense": 0.2},
    "MLA": {"attention_launch": 0.7},  # Its profiles ran the block's norms and RoPE unfused.
    "experts": {"moe": 0.2, "large_moe": 0.4},
    "MoE": {"moe": 0.2, "moe_launch": 0.25, "large_moe": 0.2},
    "engine": {"moe_launch": 1.5},
}

_NOISE = {"mean_ttft_ms": 0.12, "mean_tpot_ms": 0.04}  # Mostly the flags and versions that the table leaves out.
_OUTLIER = 2.0  # In units of noise. Further out, a row is more likely of another server than a guide to this one.
_ROWS_PER_DEPLOYMENT = 15  # More than these only repeat its errors, and share their weight.
_MOST_STEPS = 6
_STORED_DIGITS = 4


def fit_servers(
    rows: Sequence[Observation], progress: Callable[[str], None] = lambda _: None
) -> tuple[ServerFit, dict[str, list[Prediction]]]:
    """Fit the terms of every group to the benchmarks, and cross-validate them.

    Args:
        rows: From `read_benchmark_table`.
        progress: Told of each step.

    Returns:
        The fit to all rows; and each row's prediction with its "deployment" held out, with its "model" held out, and
        "uncalibrated".
    """
    setups = _setups(rows)
    model = _BenchmarksModel(setups)
    estimate = fit_terms(model.terms, model, most_steps=_MOST_STEPS, on_step=lambda step: progress(f"Step {step}"))
    predictions, errors = {}, {}
    groupings = {"deployment": [row.group for row in rows], "model": [row.settings["model"] for row in rows]}
    for name, groups in groupings.items():
        if not (held_out := cross_validate(model, estimate, groups)):
            raise InputError(f"The table has only one {name}, so none can be held out. Give it several.")
        predictions[name] = [held_out[index] for index in range(len(rows))]
        errors[name] = error_spreads(comparison_rows(predictions[name]))
    predictions["uncalibrated"] = predict(recalibrated(setups, lambda _: Calibration()))
    digests = " ".join(map(row_digest, rows))
    return ServerFit(_stored_terms(model.terms, estimate.changes), errors, _ranges(setups), digests), predictions


def error_spreads(rows: pd.DataFrame) -> dict[str, ErrorSpread]:
    """The errors of `comparison_rows` by metric, as they are stored."""
    spreads = error_summary(rows)[list(ErrorSpread._fields)].round(1).sort_index()
    return {metric: ErrorSpread(*percents) for metric, *percents in spreads.itertuples()}


def terms_for(groups: Collection[ServerGroup]) -> list[Term]:
    """The unknowns of these groups, in the order of their names."""
    terms = []
    for group in sorted(groups, key=lambda group: group.name):
        for field, spread in _SPREADS[group.kind].items():
            # Such a time is the whole of it, which cannot be negative, and not an addition to a wider group's.
            is_whole_time = group == EVERY_HOST or field in _UNHIDDEN_HOST
            terms.append(Term((field,), spread, group.name, -_START.get(field, 0.0) if is_whole_time else -math.inf))
    return terms


def groups_of_setup(setup: ServingSetup) -> tuple[ServerGroup, ...]:
    """The groups whose shipped terms a benchmark has."""
    (pool,) = setup.deployment.pools
    groups = () if pool.shard.rests_on_profile else groups_of(pool.model, pool.hardware.source)
    return (*groups, OLD_ENGINE) if ran_on_old_engine(setup.observation) else groups


def recalibrated(
    setups: Sequence[ServingSetup], calibration_of: Callable[[list[str]], Calibration]
) -> list[ServingSetup]:
    """Each setup under the calibration for its groups' names. Those that shared a deployment still do."""
    shared = {id(setup.deployment): setup for setup in setups}
    changed = {
        key: setup.deployment.replace(calibration=calibration_of([group.name for group in groups_of_setup(setup)]))
        for key, setup in shared.items()
    }
    return [setup._replace(deployment=changed[id(setup.deployment)]) for setup in setups]


class _BenchmarksModel(ServingModel):
    """The benchmarks under the terms of their groups. No one deployment, and no outlier, has much pull."""

    def __init__(self, setups: Sequence[ServingSetup]) -> None:
        groups = [groups_of_setup(setup) for setup in setups]
        terms = terms_for({group for own in groups for group in own})
        names = [[group.name for group in own] for own in groups]
        super().__init__(recalibrated(setups, lambda _: Calibration(**_START)), terms, names, _NOISE)
        counts = Counter(setup.observation.group for setup in setups)
        weights = [min(_ROWS_PER_DEPLOYMENT / counts[setup.observation.group], 1.0) for setup in setups]
        self._weight = np.repeat(weights, self.rows_by_setup)
        self._scale = super().noise(np.zeros_like(self._weight)).scale

    def noise(self, residuals: Rows) -> Noise:
        return Noise(self._scale, self._weight / np.hypot(1, residuals / (_OUTLIER * self._scale)))

    def for_folds(self, estimate: Estimate) -> Model:
        """The simulator's tangent at the whole fit. Each fold finds its own outliers."""
        return Reweighted(estimate.tangent, self.noise)

    def calibrated(self, changes: Changes, chosen: Sequence[int]) -> Sequence[ServingSetup]:
        """The setups at the `chosen` places, under the terms as they would be stored."""
        fit = ServerFit(_stored_terms(self.terms, changes), errors={}, measured={}, row_digests="")
        return recalibrated([self.setups[index] for index in chosen], fit.calibration)


def _setups(rows: Sequence[Observation]) -> list[ServingSetup]:
    setups = set_up_all(rows)
    if not all(row.measured.statistics.get(name, 0) > 0 for row in rows for name in METRICS):
        raise InputError(f"The shipped calibration is fitted to {' and '.join(METRICS)}. Give both for every row.")
    return [setup for setup in setups if isinstance(setup, ServingSetup)]


def _stored_terms(terms: Sequence[Term], changes: Changes) -> dict[str, dict[str, float]]:
    by_group: dict[str, dict[str, float]] = {}
    for each, change in zip(terms, changes, strict=True):
        (field,) = each.fields
        start = _START.get(field, 0.0) if each.group == EVERY_HOST.name else 0.0
        value = start + change if is_time(field) else math.exp(change)
        by_group.setdefault(str(each.group), {})[field] = float(f"{value:.{_STORED_DIGITS}g}")
    return by_group


def _ranges(setups: Sequence[ServingSetup]) -> dict[str, list[Any]]:
    """What the benchmarks cover, as `ServerFit.measured` holds it."""
    pools = [pool for setup in setups for pool in setup.deployment.pools]
    sizes = {
        f"{name}_parallel_size": [getattr(pool.parallelism, name) for pool in pools]
        for name in ("tensor", "pipeline", "data")
    }
    sizes |= {name: [getattr(setup.observation.load, name) for setup in setups] for name in LOAD}
    return {
        "model": sorted({pool.model.name for pool in pools}),
        "gpu": sorted({pool.hardware.gpu.name for pool in pools}),
        "kernels": sorted({pool.shard.server_groups[-1] for pool in pools if pool.shard.server_groups}),
        **{name: [min(values), max(values)] for name, values in sizes.items()},
    }


def refit(
    table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Closed-loop benchmarks, one to a row.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")] = SERVERS_FILE,
) -> None:
    """Fit the terms that the packs share, and cross-validate them."""
    fit, _ = fit_servers(read_benchmark_table(table), typer.echo)
    save_server_fit(fit, output)
    for left_out, errors in fit.errors.items():
        for metric, (median, p90) in errors.items():
            typer.echo(f"With a {left_out} left out, {metric} misses by a median {median}% and a p90 of {p90}%.")


if __name__ == "__main__":
    typer.run(refit)
