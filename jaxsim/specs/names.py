"""Helping with a name that was not found."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """A question that names the nearest of the `known` names, or nothing if none is near."""
    spelling = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name.lower(), spelling, n=1, cutoff=likeness)
    return f"Did you mean {spelling[found[0]]}? " if found else ""


def suggest(name: str, known: Iterable[str], label: str = "Built in") -> str:
    """A sentence or two: the `nearest` of the `known` names, and all of them under `label`."""
    names = list(dict.fromkeys(known))
    return f"{nearest(name, names)}{label}: {', '.join(names)}."
