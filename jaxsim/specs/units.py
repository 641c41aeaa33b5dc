"""Quantities as users type them. Case matters: `Gb` is bits and `GB` is bytes."""

import re

from jaxsim.errors import InputError

GIB = 2**30

_PREFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": GIB, "Ti": 2**40}
_BYTES = {f"{prefix}B": factor for prefix, factor in _PREFIXES.items()}
_BYTES_PER_S = {
    prefix + unit: factor * unit_bytes
    for prefix, factor in _PREFIXES.items()
    for unit, unit_bytes in {"B/s": 1, "Bps": 1, "b/s": 1 / 8, "bps": 1 / 8, "bit/s": 1 / 8}.items()
}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ms": 1e-3, "s": 1.0}
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*")


def parse_bandwidth(text: str) -> float:
    """Bytes per second, from `450GB/s` or `400Gb/s`."""
    return _parse(text, _BYTES_PER_S, "a bandwidth", "450GB/s (bytes) or 400Gb/s (bits)", least=1)


def parse_duration(text: str) -> float:
    """Seconds, from `2us`, `1.5ms` or `3s`."""
    return _parse(text, _SECONDS, "a duration", "2us, 1.5ms or 3s", least=0, most=1e9)


def parse_size(text: str) -> int:
    """Bytes, from `80GiB` or `96GB`."""
    return round(_parse(text, _BYTES, "a size", "80GiB or 96GB", least=1))


def _parse(text: str, units: dict[str, float], what: str, examples: str, least: float, most: float = 1e18) -> float:
    match = _QUANTITY.fullmatch(text)
    if match and match[2] in units:
        value = float(f"{float(match[1]) * units[match[2]]:.15g}")  # So that 5us is 5e-6, to the last digit.
        if least <= value <= most:
            return value
        if value:
            raise InputError(f"{text!r} is not {what} that any hardware has. Give one such as {examples}.")
    number = "positive number" if least else "number"
    raise InputError(f"{text!r} is not {what}. Give a {number} with its unit, such as {examples}.")
