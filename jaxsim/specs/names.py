"""Helping with a name that was not found."""

import difflib
from collections.abc import Iterable


def suggest(name: str, known: Iterable[str], label: str = "Built in") -> str:
    """A sentence or two: the nearest of the `known` names, if any is near, and all of them under `label`."""
    spelling = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), spelling, n=1, cutoff=0.5)
    guess = f"Did you mean {spelling[nearest[0]]}? " if nearest else ""
    return f"{guess}{label}: {', '.join(spelling.values())}."
