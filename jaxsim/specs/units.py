"""Quantities as users type them. Case matters: `Gb` is bits and `GB` is bytes."""

import math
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
    return _parse(text, _BYTES_PER_S, "a bandwidth", "450GB/s (bytes) or 400Gb/s (bits)", allow_zero=False)


def parse_duration(text: str) -> float:
    """Seconds, from `2us`, `1.5ms` or `3s`."""
    return _parse(text, _SECONDS, "a duration", "2us, 1.5ms or 3s", allow_zero=True)


def parse_size(text: str) -> int:
    """Bytes, from `80GiB` or `96GB`."""
    return round(_parse(text, _BYTES, "a size", "80GiB or 96GB", allow_zero=False))


def _parse(text: str, units: dict[str, float], what: str, examples: str, *, allow_zero: bool) -> float:
    match = _QUANTITY.fullmatch(text)
    if match and match[2] in units:
        value = float(match[1]) * units[match[2]]
        if math.isfinite(value) and (value > 0 or allow_zero):
            return value
    number = "number" if allow_zero else "positive number"
    raise InputError(f"{text!r} is not {what}. Give a {number} with its unit, such as {examples}.")
