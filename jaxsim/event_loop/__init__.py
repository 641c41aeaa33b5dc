"""Event loops with in-place state, compiled by JAX."""

from jaxsim.event_loop.bank import Bank
from jaxsim.event_loop.launch import launch, on_accelerator, on_chosen_device
from jaxsim.event_loop.links import Links
from jaxsim.event_loop.machine import Machine, Memory, Part, Register
from jaxsim.event_loop.mailbox import Envelopes, Mailbox
from jaxsim.event_loop.recurrence import recur
from jaxsim.event_loop.tabulate import tabulate
from jaxsim.event_loop.tournament import Tournament, precedes
from jaxsim.event_loop.xla_cpu import opaque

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
