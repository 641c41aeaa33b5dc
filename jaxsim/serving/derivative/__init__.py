"""Derivatives of a run that follow its trend, where plain autodiff would follow a sawtooth."""

from jaxsim.serving.derivative.rule import Outcome, log_rows_for, outcome

__all__ = ["Outcome", "log_rows_for", "outcome"]
