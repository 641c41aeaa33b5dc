"""Inference engines, a file for each: their defaults, their rules for starting and their launch lines."""

from jaxsim.serving.engines.base import Engine, StepLimits
from jaxsim.serving.engines.launch import LaunchLine
from jaxsim.serving.engines.vllm import Vllm

DEFAULT_ENGINE: Engine = Vllm()

__all__ = ["DEFAULT_ENGINE", "Engine", "LaunchLine", "StepLimits", "Vllm"]
