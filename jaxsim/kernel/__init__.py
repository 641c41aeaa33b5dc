"""Event loops with in-place state, compiled by JAX."""

from jaxsim.kernel.bank import Bank
from jaxsim.kernel.launch import launch, on_accelerator, on_chosen_device
from jaxsim.kernel.links import Links
from jaxsim.kernel.machine import Machine, Memory, Part, Register
from jaxsim.kernel.mailbox import Envelopes, Mailbox
from jaxsim.kernel.recurrence import recur
from jaxsim.kernel.tabulate import tabulate
from jaxsim.kernel.tournament import Tournament, precedes
from jaxsim.kernel.xla_cpu import opaque

__all__ = [
    "Bank",
    "Envelopes",
    "Links",
    "Machine",
    "Mailbox",
    "Memory",
    "Part",
    "Register",
    "Tournament",
    "launch",
    "on_accelerator",
    "on_chosen_device",
    "opaque",
    "precedes",
    "recur",
    "tabulate",
]
