"""Event loops with in-place state, compiled by JAX."""

from jaxsim.event_loop.bank import Bank
from jaxsim.event_loop.containers import LinkedList, Mailbox, MailboxStorage, Tournament, precedes
from jaxsim.event_loop.launch import launch, on_accelerator, on_chosen_device
from jaxsim.event_loop.machine import Machine, Memory, Part, Register
from jaxsim.event_loop.scans import linear_recurrence, tabulate
from jaxsim.event_loop.xla_cpu import opaque

__all__ = [
    "Bank",
    "LinkedList",
    "Machine",
    "Mailbox",
    "MailboxStorage",
    "Memory",
    "Part",
    "Register",
    "Tournament",
    "launch",
    "linear_recurrence",
    "on_accelerator",
    "on_chosen_device",
    "opaque",
    "precedes",
    "tabulate",
]
