"""Derivatives of a run that follow its trend, where plain autodiff would follow a sawtooth."""

from jaxsim.serving.derivative.base import Derivative, stacked_jvp
from jaxsim.serving.derivative.outcome import Outcome, derivative_for, is_replayed, outcome_of
from jaxsim.serving.derivative.probes import Probes
from jaxsim.serving.derivative.replay import Replay

__all__ = ["Derivative", "Outcome", "Probes", "Replay", "derivative_for", "is_replayed", "outcome_of", "stacked_jvp"]
