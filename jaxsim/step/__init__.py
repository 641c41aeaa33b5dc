"""From a model, its measured kernels and a GPU's pack to the duration of one engine step."""

from jaxsim.step.batch import Batch
from jaxsim.step.build import step_breakdown, step_cost
from jaxsim.step.cost import StepCost, uniform_batch
from jaxsim.step.hardware import Hardware, hardware_of
from jaxsim.step.notes import cost_notes
from jaxsim.step.shard import Shard

__all__ = [
    "Batch",
    "Hardware",
    "Shard",
    "StepCost",
    "cost_notes",
    "hardware_of",
    "step_breakdown",
    "step_cost",
    "uniform_batch",
]
