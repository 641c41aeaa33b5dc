"""Fitting cost modules to kernel profiles."""

from jaxsim.fit.gate import Gate, profile_gate
from jaxsim.fit.measurements import Profile
from jaxsim.fit.profile import fit_costs, fit_profile
from jaxsim.fit.sources import read_profile

__all__ = ["Gate", "Profile", "fit_costs", "fit_profile", "profile_gate", "read_profile"]
