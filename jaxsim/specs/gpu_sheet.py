"""Reading a user's spec sheet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxsim.errors import InputError
from jaxsim.files import read_toml
from jaxsim.specs.gpu import Gpu
from jaxsim.specs.names import suggest
from jaxsim.specs.units import parse_bandwidth, parse_duration, parse_size


def _tera(tflops: float) -> float:
    return tflops * 1e12


# A key of the file: the field that it sets, the types it may have, and its conversion.
_KEYS: dict[str, tuple[str, tuple[type, ...], Callable[[Any], Any]]] = {
    "name": ("name", (str,), str),
    "memory": ("memory_bytes", (str,), parse_size),
    "memory_bandwidth": ("memory_bandwidth_bytes_per_s", (str,), parse_bandwidth),
    "bf16_tflops": ("bf16_flops_per_s", (int, float), _tera),
    "fp8_tflops": ("fp8_flops_per_s", (int, float), _tera),
    "fp4_tflops": ("fp4_flops_per_s", (int, float), _tera),
    "hb_bandwidth": ("link_bandwidth_bytes_per_s", (str,), parse_bandwidth),
    "hb_latency": ("link_latency_s", (str,), parse_duration),
    "hb_domain_size": ("hb_domain_size", (int,), int),
    "nic_bandwidth": ("nic_bandwidth_bytes_per_s", (str,), parse_bandwidth),
    "watts": ("power_w", (int, float), float),
    "l2_cache": ("l2_cache_bytes", (str,), parse_size),
    "pack": ("pack", (str,), str),
}
_REQUIRED = ("memory", "memory_bandwidth", "bf16_tflops")
_WANTED = {str: "text in quotes, with its unit if it has one", int: "a whole number", float: "a number"}


def read_sheet(path: Path) -> Gpu:
    sheet = read_toml(path, "a spec sheet, or a built-in GPU's name")
    sheet = {key.lower().replace("-", "_"): value for key, value in sheet.items()}
    fields: dict[str, Any] = {"name": path.stem}
    for key, value in sheet.items():
        if key not in _KEYS:
            raise InputError(f"{path}: {key} is not a key of a spec sheet. {suggest(key, _KEYS, 'The keys')}")
        field, types, convert = _KEYS[key]
        if type(value) not in types:
            raise InputError(f"{path}: {key} is {value!r}; give {_WANTED[types[-1]]}.")
        try:
            fields[field] = convert(value)
        except InputError as error:
            raise InputError(f"{path}, {key}: {error}") from error
    if missing := [key for key in _REQUIRED if not sheet.get(key)]:
        raise InputError(f"{path} lacks {' and '.join(missing)}. A spec sheet needs {', '.join(_REQUIRED)}, above 0.")
    try:
        return Gpu(**fields)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
