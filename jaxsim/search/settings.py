"""The names that a study accepts, and their types, read from the functions that take them."""

import dataclasses
import math
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxsim.errors import InputError
from jaxsim.serving import deploy
from jaxsim.serving.disaggregation import PREFIXES
from jaxsim.serving.load import workload_of
from jaxsim.specs import Gpu, load_gpu, parse_bandwidth, parse_duration, parse_size
from jaxsim.topology import Prices, make_fabric
from jaxsim.training import Layout, Recipe, training_job
from jaxsim.training.space import OPTIONS
from jaxsim.workload import generate

Kind = Literal["serving", "training"]
Settings = dict[str, Any]

_UNITS: dict[str, tuple[Callable[[str], float], str]] = {
    "bandwidth": (parse_bandwidth, "450GB/s"),
    "latency": (parse_duration, "2us"),
    "memory": (parse_size, "80GiB"),
}
_WANTED = {bool: "true or false", float: "a number", int: "a whole number", str: "text in quotes"}


class Setting(NamedTuple):
    type: type  # One of `_WANTED`.
    objects: tuple[Any, ...] = ()  # What Python may give instead. `Path` marks text that may name a file.


def _settings_of(function: Any, *but: str) -> dict[str, Setting]:
    """The annotated arguments that a file or a program can give."""

    def classes(hint: Any) -> list[type]:
        if typing.get_origin(hint) is Literal:
            return [str]
        return [each for part in typing.get_args(hint) for each in classes(part)] or [hint]

    settings = {}
    for name, hint in typing.get_type_hints(function).items():
        kinds = [kind for kind in classes(hint) if isinstance(kind, type) and kind not in (type(None), Any)]
        if kinds and name not in ("return", *but):
            plain = next((kind for kind in _WANTED if kind in kinds), object)
            settings[name] = Setting(plain, tuple(kind for kind in kinds if kind not in _WANTED))
    return settings


# Keys of a spec sheet that override the chosen GPU's: its field, and the field's value for 1.
_SPEC_FIELDS = {
    "memory": ("memory_bytes", 1),
    "memory_bandwidth": ("memory_bandwidth_bytes_per_s", 1),
    **{f"{arithmetic}_tflops": (f"{arithmetic}_flops_per_s", 1e12) for arithmetic in ("bf16", "fp8", "fp4")},
}
SPEC = dict.fromkeys(_SPEC_FIELDS, Setting(float))
_NETWORK_PRICES = {field.name: Setting(float) for field in dataclasses.fields(Prices)}
POOL = _settings_of(deploy) | _NETWORK_PRICES | SPEC
LOAD = _settings_of(generate) | _settings_of(workload_of)
NETWORK = _settings_of(make_fabric, "gpu", "gpus", "kind", "pack", "pipelined", "whole_domains")
JOB = _settings_of(training_job) | _settings_of(Recipe) | NETWORK
GPU_PRICES = dict.fromkeys(("gpu_usd", "gpu_power_w"), Setting(float))
PRICES = _NETWORK_PRICES | GPU_PRICES
# The field of `Layout` that each flag sets.
LAYOUT_FIELDS = {OPTIONS.get(field, field).lstrip("-").replace("-", "_"): field for field in Layout._fields}
_LAYOUT = dict.fromkeys(LAYOUT_FIELDS, Setting(int)) | {"recompute": Setting(str), "sequence_parallel": Setting(bool)}

_POOLS = {prefix + name: setting for prefix in PREFIXES for name, setting in POOL.items() if name != "model"}
SETTINGS: dict[Kind, dict[str, Setting]] = {
    "serving": POOL | LOAD | {"goodput": Setting(str), "at_capacity": Setting(bool)} | _POOLS,
    "training": JOB | _LAYOUT | SPEC | PRICES,
}
# The metrics that a GPU without a price or without watts lacks, each with the setting that gives it.
SETTING_BEHIND = {
    **dict.fromkeys(
        ("usd_per_hour", "usd_per_million_tokens", "goodput_per_usd", "capacity_per_usd"), "gpu_usd_per_hour"
    ),
    **dict.fromkeys(
        ("power_w", "total_power_w", "joules_per_million_tokens", "goodput_per_watt", "capacity_per_watt"),
        "gpu_power_w",
    ),
}
_ALIASES = {
    "profile": "use_profile",
    "q": "quantization",
    "watts": "gpu_power_w",
    **{field: name for name, field in LAYOUT_FIELDS.items()},
    **{f"random_{name}": name for name in LOAD},
}


def canonical(key: str, kind: Kind) -> str:
    """A flag's name in any spelling, as the functions have it."""
    name = key.strip().lower().lstrip("-").replace("-", "_")
    pool, aliases = prefix_of(name), _ALIASES | ({"ep": "enable_expert_parallel"} if kind == "serving" else {})
    return pool + aliases.get(name.removeprefix(pool), name.removeprefix(pool))


def prefix_of(name: str) -> str:
    """Of the pool that it sets, or nothing."""
    return next((prefix for prefix in PREFIXES if name.startswith(prefix)), "")


def flag(name: str) -> str:
    return name.replace("_", "-")


def checked_value(name: str, setting: Setting, value: Any, *, needs_unit: bool = False) -> Any:
    """Of the setting's type. A quantity becomes bytes, seconds or bytes per second."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, setting.objects):
        return str(value) if isinstance(value, Path) else value
    parse, example = _UNITS.get(name.rpartition("_")[2], (None, ""))
    if parse and isinstance(value, str):
        try:
            return float(parse(value))
        except InputError as error:
            raise InputError(f"{flag(name)}: {error}") from None
    if parse and needs_unit:
        raise InputError(f'{flag(name)} is {value!r}; give it with its unit and in quotes, such as "{example}".')
    if setting.type is float and value == "inf":
        value = math.inf
    if type(value) in (int, float) and abs(value) < 2**63 and setting.type is int and value % 1 == 0:
        return int(value)
    if type(value) in (int, float) and setting.type is float and (abs(value) < 2**63 or abs(value) == math.inf):
        return float(value)
    if type(value) is setting.type and setting.type in (bool, str):
        return value
    wanted = _WANTED.get(setting.type) or f"a {setting.objects[0].__name__}, from Python"
    raise InputError(f"{flag(name)} is {value!r:.60}; give {wanted}.")


def chosen(settings: Settings, names: Any) -> Settings:
    return {name: value for name, value in settings.items() if name in names}


def spec_fields(gpu: Gpu, settings: Settings) -> Settings:
    """The fields of `gpu` that the settings change. Unless given, FP8 and FP4 FLOP/s keep their ratios to BF16's."""
    fields = {field: settings[name] * unit for name, (field, unit) in _SPEC_FIELDS.items() if name in settings}
    if "bf16_tflops" in settings and gpu.bf16_flops_per_s:
        for field in ("fp8_flops_per_s", "fp4_flops_per_s"):
            fields.setdefault(field, getattr(gpu, field) / gpu.bf16_flops_per_s * fields["bf16_flops_per_s"])
    return fields


def check_spec(gpu: Gpu, name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{flag(name)} is {value}; give a finite number above 0.")
    if not getattr(gpu, _SPEC_FIELDS[name][0]):
        raise InputError(f"{gpu.name} has no {flag(name)} to change. Describe such a GPU with a spec sheet.")


def gpu_of(gpu: Any) -> Gpu:
    return gpu if isinstance(gpu, Gpu) else load_gpu(gpu)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray)
