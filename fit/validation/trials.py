"""Measured runs with the deployments that stand for them, grouped into cells."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxsim.costs import Costs
from jaxsim.errors import InputError
from jaxsim.fit.devices import check_same_gpu, named_gpu, recognise
from jaxsim.fit.validation.run import LATENCY_KEY, Measurement, Requests, Run, statistics_ms
from jaxsim.fit.validation.settings import records_layout
from jaxsim.serving import Deployment, Disaggregated, Failure, Result
from jaxsim.serving.flags import deployment_of
from jaxsim.specs import BYTES_PER_ELEMENT, Gpu, ModelShape, load_model
from jaxsim.workload import Workload

_LIKE_LENGTHS = 0.1
_NO_LAYOUT = "No layout was recorded, so each server is taken as one GPU. If it had more, give --tensor-parallel-size."


class Trial(NamedTuple):
    id: str
    cell: str
    deployment: Deployment | Disaggregated | None  # None, with a `reason`, if it cannot be simulated.
    workload: Workload
    measured: Measurement
    reason: str = ""

    def samples_s(self, result: Result) -> dict[str, np.ndarray]:
        """The simulated latencies: of the very requests that were measured, where the two can be paired."""
        return Requests.of(result).samples_s(self.measured.requests if self.measured.is_paired else None)

    def predicted(self, result: Result) -> dict[str, float]:
        """Those of the measured statistics that a simulation gives."""
        wanted = self.measured.statistics
        values = statistics_ms(self.samples_s(result), wanted)
        for name in wanted:
            key = name.replace("p50_", "median_")
            is_by_request = (match := LATENCY_KEY.fullmatch(name)) and match["latency"] != "itl"
            if not is_by_request and key in result.summary:
                values[name] = float(result.summary[key])
        return values

    def refusal(self, result: Result) -> str:
        """Why the settings cannot have been the server's, if the simulation turns away what that served."""
        requests, failure = self.measured.requests, np.asarray(result.failure)
        served = np.asarray(self.workload.output_tokens) > 0 if requests is None else ~np.isnan(requests.first_token_s)
        if not (lost := failure[served & (failure != Failure.NONE)]).size:
            return ""
        return (
            f"With these settings {len(lost):,} of the requests that were served fail as {Failure(lost[0]).reason}. "
            "Give the server's --max-model-len, --num-gpu-blocks-override and parallel sizes."
        )


def set_up_trials(
    runs: Sequence[Run], gpu: Gpu | None, costs: Costs | None, settings: dict[str, Any]
) -> tuple[list[Trial], list[str]]:
    """And notes. `settings` go to `deploy`, over those that a run recorded."""
    trials, notes = [], []
    deployments: dict[str, Deployment | Disaggregated] = {}
    for run, cell in zip(runs, _cells(runs), strict=True):
        notes += [(run.id, note) for note in run.notes]
        notes += [
            (run.id, f"{name} was recorded as {run.settings[name]}, and is taken as {value}.")
            for name, value in settings.items()
            if name != "model" and run.settings.get(name, value) != value
        ]
        try:
            if run.refusal:
                raise InputError(run.refusal)
            chosen = run.settings | settings | _hardware(run, gpu, costs)
            if "gpu" not in run.settings and gpu is None and costs is None:
                notes.append((run.id, f"No GPU was recorded, so it is taken as {chosen['gpu'].name} from the name."))
            if "model" not in chosen:
                raise InputError("No model was recorded. Give --model.")
            if "model" not in settings and (known := _known_model(chosen["model"])) != chosen["model"]:
                notes.append((run.id, f"{chosen['model']} is not on this machine, so it is taken as {known}."))
                chosen["model"] = known
            if (key := repr([sorted(run.settings.items()), chosen["gpu"]])) not in deployments:
                deployments[key] = deployment_of(**chosen)
            _check_layout(run, deployments[key], records_layout(chosen))
            if not records_layout(chosen) and run.gpus is None:
                notes.insert(0, (run.id, _NO_LAYOUT))
            trials.append(Trial(run.id, cell, deployments[key], run.workload, run.measured))
        except InputError as error:
            trials.append(Trial(run.id, cell, None, run.workload, run.measured, str(error)))
    return trials, _gathered(notes)


def _known_model(recorded: str) -> str:
    """A server's local path stands for the built-in model that it is named after, unless it is here too."""
    path = PurePosixPath(recorded)
    if Path(recorded).exists() or not (recorded.startswith(("/", ".", "~")) or len(path.parts) > 2):
        return recorded
    # Hugging Face's cache has models--PUBLISHER--NAME/snapshots/HASH.
    cached = [part for part in path.parts if part.startswith("models--")]
    name = (cached or [path.name])[-1].rpartition("--")[2]
    try:
        return load_model(name).name
    except InputError:
        raise InputError(f"The model was recorded as {recorded}, which is not on this machine. Give --model.") from None


def _check_layout(run: Run, deployment: Deployment | Disaggregated, is_given: bool) -> None:
    """Refuse a layout that the run's own record rules out."""
    remedy = "Give the server's --tensor-parallel-size, with any other parallel sizes and --replicas."
    if run.gpus not in (None, deployment.gpus):
        raise InputError(f"It recorded {run.gpus:,} GPUs, and its layout has {deployment.gpus:,}. {remedy}")
    model, gpu = deployment.pools[-1].model, deployment.pools[-1].hardware.gpu
    tpot_ms = run.measured.statistics.get("mean_tpot_ms")
    if not is_given and tpot_ms and gpu.has_spec_sheet:
        read_bytes = model.weight_bytes(experts=model.experts_per_token) - _embedding_bytes(model)
        if tpot_ms < (least_ms := 1e3 * read_bytes / gpu.memory_bandwidth_bytes_per_s):
            raise InputError(
                f"No layout was recorded, and it was not one {gpu.name}: reading the weights there takes "
                f"{least_ms:.1f} ms a token, and it measured {tpot_ms:.1f}. {remedy}"
            )


def _embedding_bytes(model: ModelShape) -> int:
    """A step only looks a few of its rows up, unless it is also the head."""
    return 0 if model.tied_embeddings else model.vocab_size * model.hidden_size * BYTES_PER_ELEMENT


def _hardware(run: Run, gpu: Gpu | None, costs: Costs | None) -> dict[str, Any]:
    recorded, given = run.settings.get("gpu"), costs.gpu if costs else gpu
    if given is not None:
        check_same_gpu(recorded or "", given)
        return {"gpu": None if costs else gpu, "costs": costs}
    if chosen := named_gpu(recorded) if recorded else recognise(run.id):
        return {"gpu": chosen}
    raise InputError("No GPU was recorded. Give --gpu or --costs.")


def _gathered(notes: list[tuple[str, str]]) -> list[str]:
    ids: dict[str, list[str]] = {}
    for name, note in notes:
        ids.setdefault(note, []).append(name)
    return [f"{each[0]}{f' and {len(each) - 1} more' * (len(each) > 1)}: {note}" for note, each in ids.items()]


def _cells(runs: Sequence[Run]) -> list[str]:
    """A cell that is not named takes what its trials' names share."""
    firsts: dict[str, list[tuple[int, np.ndarray]]] = {}
    members: dict[int, list[str]] = {}
    first_of = []
    for index, run in enumerate(runs):
        served = np.asarray(run.workload.output_tokens) > 0
        lengths = np.array([run.workload.prompt_tokens, run.workload.output_tokens])[:, served].mean(axis=1)
        alike = firsts.setdefault(repr([sorted(run.settings.items()), run.load, run.cell, recognise(run.id)]), [])
        first = next((first for first, its in alike if np.allclose(lengths, its, _LIKE_LENGTHS)), index)
        if first == index:
            alike.append((index, lengths))
        members.setdefault(first, []).append(run.id)
        first_of.append(first)
    shared = {first: _shared_part(ids) for first, ids in members.items()}
    uses = Counter(shared.values())
    names = {first: name if name and uses[name] == 1 else members[first][0] for first, name in shared.items()}
    return [run.cell or names[first] for run, first in zip(runs, first_of, strict=True)]


def _shared_part(ids: list[str]) -> str:
    return ids[0] if len(ids) == 1 else re.sub(r"[\W_]*[^\W_]*$", "", os.path.commonprefix(ids), count=1)  # noqa: RUF071
