"""Fitting cost modules to kernel profiles."""

from jaxsim.fit.profile import fit_profile

__all__ = ["fit_profile"]
