"""Choosing the job and the layout that stand for a measured training run."""

import json
from collections.abc import Sequence

from jaxsim.fit.devices import check_same_gpu, named_gpu
from jaxsim.fit.observation import Observation, TrainingBatch
from jaxsim.fit.prediction.setups import Overrides, TrainingSetup
from jaxsim.training import RECOMPUTE, Layout, search, training_job
from jaxsim.training.recipe import check_choice
from jaxsim.training.scale import TRAINING_SCALE_FILE

_LAYOUT = (
    "tp",
    "cp",
    "dp",
    "pp",
    "ep",
    "interleave",
    "micro_batch_size",
    "sequence_parallel",
    "zero_stage",
    "recompute",
)


class TrainingRuns:
    """Sets up training runs. What a run leaves open of its layout is searched; its measured time plays no part."""

    def __init__(self, runs: Sequence[Observation], overrides: Overrides) -> None:
        self._runs, self._overrides = runs, overrides

    def set_up(self, run: Observation) -> TrainingSetup:
        assert isinstance(run.load, TrainingBatch)
        settings, costs = run.settings | run.load._asdict(), self._overrides.costs
        fixed = {name: settings.pop(name, None) for name in _LAYOUT}
        if (given := self._overrides.given_gpu) is not None:
            check_same_gpu(settings["gpu"], given)
        settings["gpu"] = None if costs else given or named_gpu(settings["gpu"])
        job = training_job(**settings, costs=costs, gpu_memory_utilization=1.0)  # The run did fit.
        if None in fixed.values():
            return TrainingSetup(run, job, search(job, 1, **fixed).best)
        check_choice("recompute", fixed["recompute"], RECOMPUTE)
        return TrainingSetup(run, job, Layout(**fixed | {"recompute": RECOMPUTE.index(fixed["recompute"])}))

    def notes(self) -> list[str]:
        """Whether the shipped ratios were fitted to these runs."""
        if not self._runs:
            return []
        fitted = json.loads(TRAINING_SCALE_FILE.read_text(encoding="utf-8"))["runs"]
        if not (seen := sum(run.id in fitted for run in self._runs)):
            return []
        return [
            f"The shipped training ratios were fitted to {seen:,} of these {len(self._runs):,} runs, so their errors "
            "here flatter them."
        ]
