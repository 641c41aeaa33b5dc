"""Derivatives of a run that follow its trend, where plain autodiff would follow a sawtooth."""

from jaxsim.serving.derivative.log_size import log_rows_for
from jaxsim.serving.derivative.rule import Outcome, outcome

__all__ = ["Outcome", "log_rows_for", "outcome"]
