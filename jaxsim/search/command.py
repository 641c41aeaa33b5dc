"""A line that starts a design in a real program."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Command(NamedTuple):
    """A shell command that starts a design, or one pool of it.

    Attributes:
        what: What it starts, in a few words.
        line: The command, quoted for a POSIX shell.
        notes: What its arguments cannot say.
        environment: The variables that the program needs, as NAME=VALUE.
    """

    what: str
    line: str
    notes: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()


def words(options: Mapping[str, Any]) -> list[str]:
    """Options as command-line words. True is a bare flag, and False or None is left out."""
    listed = []
    for name, value in options.items():
        if value is True:
            listed.append(f"--{name}")
        elif value is not None and value is not False:
            listed += [f"--{name}", str(value)]
    return listed
