"""Serving: deployments, inference engines, the event loop, statistics and derivatives."""

from jaxsim.serving.build import deploy
from jaxsim.serving.capacity import Capacity, capacity
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated, disaggregate
from jaxsim.serving.flags import deployment_of
from jaxsim.serving.overload import Saturation, saturation
from jaxsim.serving.result import Result
from jaxsim.serving.scheduler import Failure, Scheduler
from jaxsim.serving.sensitivity import elasticities
from jaxsim.serving.serve import serve
from jaxsim.serving.simulation import simulate
from jaxsim.serving.sizing import fewest_gpus
from jaxsim.serving.statistics import Slo
from jaxsim.serving.trust import expected_error

__all__ = [
    "Capacity",
    "Deployment",
    "Disaggregated",
    "Failure",
    "Result",
    "Saturation",
    "Scheduler",
    "Slo",
    "capacity",
    "deploy",
    "deployment_of",
    "disaggregate",
    "elasticities",
    "expected_error",
    "fewest_gpus",
    "saturation",
    "serve",
    "simulate",
]
