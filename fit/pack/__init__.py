"""Fitting GPU packs to kernel times over many shapes."""

from jaxsim.fit.pack.fit import fit_pack
from jaxsim.fit.pack.read import read_rows

__all__ = ["fit_pack", "read_rows"]
