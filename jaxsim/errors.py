"""The one exception and the one warning that users are meant to see, and the check of an argument's type."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

_IN_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", type(None): "None"}


class InputError(ValueError):
    """Input that cannot be used. The message names the file, row or option, and the remedy."""


class InputNote(UserWarning):
    """Something that a reader left out of a file, or assumed of it. A command adds it to its output."""

    def __init__(self, message: str, left_out: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.left_out = left_out or {}  # Rows, by the reason.


def check_type(name: str, value: object, *kinds: type) -> None:
    """Refuse an argument of none of these classes, which would otherwise fail far from where it was given."""
    if not isinstance(value, kinds):
        wanted = " or ".join(_IN_WORDS.get(kind, f"a {kind.__name__}") for kind in kinds)
        raise InputError(f"{name} is {value!r:.60}; give {wanted}.")


def check_types(function: Callable[..., Any], arguments: Mapping[str, object]) -> None:
    """`check_type` by the annotations of `function`. Arrays may stand for numbers, so that they can be traced."""
    for name, annotation in function.__annotations__.items():
        kinds, value = get_args(annotation) or (annotation,), arguments.get(name)
        if name not in arguments or Any in kinds or (isinstance(value, int) and {bool, float} & set(kinds)):
            continue
        if {bool, int, float}.isdisjoint(kinds) or not hasattr(value, "dtype"):
            check_type(name, value, *kinds)
