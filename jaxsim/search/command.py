"""A line that starts a design in a real program."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Command(NamedTuple):
    what: str
    line: str  # Quoted for a POSIX shell.
    notes: tuple[str, ...] = ()  # What the arguments cannot say.
    environment: tuple[str, ...] = ()  # What the program needs set, as NAME=VALUE.


def words(options: Mapping[str, Any]) -> list[str]:
    """Flags with their values. True is a bare flag, and False or None is left out."""
    listed = []
    for name, value in options.items():
        if value is True:
            listed.append(f"--{name}")
        elif value is not None and value is not False:
            listed += [f"--{name}", str(value)]
    return listed
