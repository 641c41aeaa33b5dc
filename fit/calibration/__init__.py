"""Fitting a few terms to end-to-end measurements, through the simulator. `costs.py` applies this core to files."""

from jaxsim.fit.calibration.observations import Latencies, Statistics
from jaxsim.fit.calibration.serving import Case, ServingModel, fields_of
from jaxsim.fit.calibration.solver import Estimate, LinearModel, Noise, fit_terms
from jaxsim.fit.calibration.terms import Term, changed, term

__all__ = [
    "Case",
    "Estimate",
    "Latencies",
    "LinearModel",
    "Noise",
    "ServingModel",
    "Statistics",
    "Term",
    "changed",
    "fields_of",
    "fit_terms",
    "term",
]
