"""The run-time check of every jaxtyping annotation in the package, which `conftest.py` installs."""

import typing

from beartype import BeartypeConf, beartype
from jaxtyping import AbstractArray

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_shapes(function):
    """Check only the annotations with a shape. mypy checks the others, and bad input must reach our own errors."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if _has_shape(hint)}
    return _check(function)


def _has_shape(hint):
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(_has_shape, typing.get_args(hint)))
