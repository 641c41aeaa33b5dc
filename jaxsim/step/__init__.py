"""From a model, its kernel costs and a link to the duration of one engine step."""

from jaxsim.step.batch import Batch
from jaxsim.step.build import CostScale, step_cost
from jaxsim.step.cost import StepCost

__all__ = ["Batch", "CostScale", "StepCost", "step_cost"]
