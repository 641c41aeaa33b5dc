"""Scheduling policies: the choices that decide an engine's next batch."""

from jaxsim.serving.schedulers.base import RankView, SchedulingPolicy
from jaxsim.serving.schedulers.fcfs import Fcfs

POLICIES: dict[str, SchedulingPolicy] = {policy.name: policy for policy in [Fcfs()]}

__all__ = ["POLICIES", "Fcfs", "RankView", "SchedulingPolicy"]
