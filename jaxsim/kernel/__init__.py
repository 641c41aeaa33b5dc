"""Event loops with in-place state, compiled by JAX."""

from jaxsim.kernel.launch import launch
from jaxsim.kernel.links import Links
from jaxsim.kernel.machine import Machine, Memory, Part, Register
from jaxsim.kernel.recurrence import recur
from jaxsim.kernel.tabulate import tabulate
from jaxsim.kernel.xla_cpu import opaque

__all__ = ["Links", "Machine", "Memory", "Part", "Register", "launch", "opaque", "recur", "tabulate"]
