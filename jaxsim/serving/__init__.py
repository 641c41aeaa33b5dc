"""Serving on one vLLM replica: its engine, statistics and derivatives."""

from jaxsim.serving.deployment import Deployment, deploy
from jaxsim.serving.result import Result
from jaxsim.serving.scheduler import Failure, Scheduler
from jaxsim.serving.sensitivity import elasticities
from jaxsim.serving.serve import serve
from jaxsim.serving.simulation import simulate
from jaxsim.serving.statistics import Slo

__all__ = ["Deployment", "Failure", "Result", "Scheduler", "Slo", "deploy", "elasticities", "serve", "simulate"]
