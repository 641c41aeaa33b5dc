"""Comparing predictions with real servers and training runs."""

from jaxsim.fit.validation.judge import Verdict, verdict
from jaxsim.fit.validation.predict import validate
from jaxsim.fit.validation.run import STATISTICS, Measurement, Requests, Run
from jaxsim.fit.validation.sources import read_measured
from jaxsim.fit.validation.validation import Validation

__all__ = [
    "STATISTICS",
    "Measurement",
    "Requests",
    "Run",
    "Validation",
    "Verdict",
    "read_measured",
    "validate",
    "verdict",
]
