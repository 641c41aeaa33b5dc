"""From measurements to calibrated costs."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.costs import Calibration, Costs, Provenance, builtin_costs
from jaxsim.costs.calibration import REGIME_FIELDS
from jaxsim.costs.servers import EVERY_HOST, server_fit
from jaxsim.errors import InputError
from jaxsim.fit.calibration.holdout import Fit
from jaxsim.fit.calibration.on_training import fit_training
from jaxsim.fit.calibration.on_trials import fit_trials
from jaxsim.fit.calibration.serving import fields_of
from jaxsim.fit.calibration.terms import is_time
from jaxsim.fit.calibration.uncertainty import term_table
from jaxsim.fit.points import DEPLOYMENT, METRICS, points_notes
from jaxsim.fit.training_table import set_up_run
from jaxsim.fit.validation.predict import Progress, cells_of_points, loaded_hardware, points_on, quietly
from jaxsim.fit.validation.run import Measurement
from jaxsim.fit.validation.settings import check_names
from jaxsim.fit.validation.sources import Measured, Sources, read_measured
from jaxsim.fit.validation.trials import Trial, set_up_trials
from jaxsim.serving import simulate
from jaxsim.specs import Gpu, load_gpu
from jaxsim.specs.names import suggest
from jaxsim.training import TrainingScale

_SURPRISE = 4.0  # In prior standard deviations.


@dataclasses.dataclass(frozen=True, eq=False)
class Calibrated:
    costs: Costs  # Fitted to all the measurements.
    terms: pd.DataFrame  # By term: `before`, `value`, its 95% interval `low` to `high`, `status`, `confused_with`.
    fitted: pd.DataFrame  # `id`, `metric`, `measured`, `before` and `after`, in sample.
    held_out: pd.DataFrame  # The same, each row from a fit that had not seen it. It may be empty.
    method: str  # What was held out.
    notes: list[str]

    def costs_for(self, gpu: str | Path | Gpu) -> Costs:
        """The same terms over the built-in pack of a GPU, which may be another."""
        gpu = gpu if isinstance(gpu, Gpu) else load_gpu(gpu)
        note = f"{self.costs.provenance.notes[-1]} Its terms were carried from {self.costs.gpu.name} to {gpu.name}."
        values = fields_of(self.costs.calibration)
        if self.costs.by_degree:  # Over a profile the times are all of the host's. A pack comes with some.
            shipped = fields_of(server_fit().calibration([EVERY_HOST]))
            values |= {name: values[name] - shipped[name] for name in self.terms.index if is_time(name)}
        carried = _pack_alone(gpu, [note])
        return dataclasses.replace(carried, calibration=Calibration(**values), training=self.costs.training)


def calibrate(
    measured: Sources,
    gpu: str | Path | Gpu | None = None,
    *,
    costs: str | Path | Costs | None = None,
    terms: str | Sequence[str] | None = None,
    range_ratio: float = 0.0,
    progress: Progress = quietly,
    **settings: Any,
) -> Calibrated:
    """Fit `terms` jointly to all that was `measured`, starting from the built-in costs of `gpu` or from `costs`.

    Terms are fields of `Calibration`, or for training runs of `TrainingScale`, and go on top of the shipped ones. The
    other arguments are those of `validate`.
    """
    gpu, costs = loaded_hardware(gpu, costs)
    if gpu is None and costs is None:
        raise InputError("Give the GPU that was measured (--gpu), or a cost file to start from (--costs).")
    settings = check_names(settings)
    if pooled := [name for name in settings if name.endswith(("_gpu", "_costs"))]:
        raise InputError(f"A cost file holds one GPU, so {pooled[0]} cannot be calibrated. Measure each GPU apart.")
    progress("Reading", 0, None)
    read = read_measured(measured, range_ratio)
    if read.training and (read.runs or read.points or settings):
        raise InputError(
            "Training runs share no term and no flag with serving. Calibrate on each apart: give the first's output "
            "as --costs to the second, and the file keeps both."
        )
    if read.training:
        costs = costs or _pack_alone(gpu)  # type: ignore[arg-type]
        before = {name: costs.training.get(name, 1.0) for name in TrainingScale._fields}
        fit, notes = _on_training(read, costs, _chosen(terms, before), progress)
    else:
        costs = _starting_costs(read, gpu, costs, settings)
        before = fields_of(costs.calibration)
        fit, notes = _on_serving(read, costs, settings, _chosen(terms, before), progress)
    table = term_table(fit.terms, fit.estimate, before)
    values = before | dict(zip(table.index, table.value.tolist(), strict=True))
    after: dict[str, Any] = {"training": values} if read.training else {"calibration": Calibration(**values)}
    ids = fit.fitted.id.unique()
    record = f"Calibrated end to end on {ids[0]}{f' and {len(ids) - 1} more' * (len(ids) > 1)}."
    provenance = dataclasses.replace(costs.provenance, notes=[*costs.provenance.notes, record])
    calibrated = dataclasses.replace(costs, provenance=provenance, **after)
    return Calibrated(calibrated, table, fit.fitted, fit.held_out, fit.method, notes + _surprises(fit) + _setback(fit))


def _chosen(terms: str | Sequence[str] | None, known: dict[str, float]) -> list[str]:
    if terms is None:
        return [name for name in known if name not in REGIME_FIELDS]
    names = terms.replace(",", " ").split() if isinstance(terms, str) else terms
    for name in names or [""]:
        if name not in known:
            raise InputError(f"There is no term {name!r} for these measurements. {suggest(name, known, 'Terms')}")
    return [name for name in known if name in names]


def _pack_alone(gpu: Gpu, notes: Sequence[str] = ()) -> Costs:
    return Costs(None, gpu, Provenance([], {}, {}, list(notes)), {}, {})


def _starting_costs(read: Measured, gpu: Gpu | None, costs: Costs | None, settings: dict[str, Any]) -> Costs:
    """One file must price all the runs, so a built-in profile is taken only if it covers them all."""
    if costs is None:
        assert gpu is not None
        deployments = [trial.deployment for trial in set_up_trials(read.runs, gpu, None, settings)[0]]
        shards = [(pool.model, pool.parallelism.tensor) for each in deployments if each for pool in each.pools]
        costs = builtin_costs(shards[0][0], gpu, shards[0][1]) if shards and not read.points else _pack_alone(gpu)
        costs = costs if all(costs.covers(*shard) for shard in shards) else _pack_alone(gpu)
    return costs if settings.get("use_profile", True) else dataclasses.replace(costs, model=None, by_degree={})


def _on_serving(
    read: Measured, costs: Costs, settings: dict[str, Any], fields: list[str], progress: Progress
) -> tuple[Fit, list[str]]:
    trials, notes = set_up_trials(read.runs, None, costs, settings)
    progress("Simulating", 0, None)
    for trial in trials:
        if reason := _refusal(trial):
            raise InputError(f"{trial.id}: {reason}")
    units, reasons = [trial.cell for trial in trials], []
    for table in read.points:
        notes += points_notes(table)
        points = points_on(table, None, costs, settings)
        for row, cell, point in zip(table.to_dict("records"), cells_of_points(table), points, strict=True):
            statistics = {name: row[name] for name in METRICS if row.get(name, math.nan) > 0}
            trial = Trial(point.id, cell, point.deployment, point.workload, Measurement(statistics), point.reason)  # type: ignore[arg-type]
            if reason := _refusal(trial) if statistics else "Nothing was measured.":
                reasons.append(reason)
            else:
                trials.append(trial)
                units.append(repr([row[name] for name in DEPLOYMENT]))
    notes += _left_out(reasons, len(trials))
    if len(set(units)) == 1:
        units = [trial.cell for trial in trials]
    return fit_trials(trials, fields, units, progress), notes


def _refusal(trial: Trial) -> str:
    return trial.reason if trial.deployment is None else trial.refusal(simulate(trial.deployment, trial.workload))


def _on_training(read: Measured, costs: Costs, fields: list[str], progress: Progress) -> tuple[Fit, list[str]]:
    rows: list[Any] = [row for table in read.training for row in table.itertuples()]
    runs, reasons = [], []
    for done, row in enumerate(rows):
        progress("Laying out training runs", done, len(rows))
        try:
            if not row.iteration_s > 0:
                raise InputError("Nothing was measured.")
            (run := set_up_run(row, costs=costs)).predicted_s()
            runs.append(run)
        except InputError as error:
            reasons.append(str(error))
    notes = _left_out(reasons, len(runs))
    progress("Calibrating", 0, None)
    return fit_training(runs, fields), notes


def _left_out(reasons: list[str], usable: int) -> list[str]:
    notes = [f"{count:,} of the rows left out: {reason}" for reason, count in Counter(reasons).most_common()]
    if not usable:
        raise InputError(f"No row can be used. {' '.join(notes[:3])}")
    return notes


def _surprises(fit: Fit) -> list[str]:
    changes = zip(fit.terms, fit.estimate.changes, strict=False)
    far = [each.name for each, change in changes if abs(change) > _SURPRISE * each.spread]
    return [
        f"{', '.join(far)} moved far more than is usual. Check the model, the GPU and the engine's settings: "
        "terms that make up for a wrong one will not carry over to other loads."
    ] * bool(far)


def _setback(fit: Fit) -> list[str]:
    before, after = ((fit.held_out[side] / fit.held_out.measured - 1).abs().sum() for side in ("before", "after"))
    return [
        "What was held out is predicted no better than before. Keep the costs that you had, or measure more settings."
    ] * bool(after >= before > 0)
