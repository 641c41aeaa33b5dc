"""Which GPU a profile is of."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.specs import BUILTIN_GPUS, Gpu, load_gpu
from jaxsim.specs.units import GIB

_OTHER_BOARDS = {"pcie", "nvl", "max", "laptop", "mig"}  # The same chip, at other clocks or with other memory.
_ROUNDED_MEMORY = 0.07  # A board that is sold as 48 GB has 45 GiB.
_REMEDY = "Give --gpu a built-in name or a .toml spec sheet."


def choose_gpu(given: Gpu | str | Path | None, devices: Mapping[str, Path], unnamed: list[Path]) -> Gpu:
    """`devices` are the names that files give, each with such a file. The `unnamed` files give none."""
    named = {device: recognise(device) for device in devices}
    known = {gpu.name: devices[device] for device, gpu in named.items() if gpu is not None}
    if len(known) > 1:
        found = " and ".join(f"{path} is of {name}" for name, path in known.items())
        raise InputError(f"{found}. A cost file holds one GPU; fit them separately.")
    if given is not None:
        gpu = given if isinstance(given, Gpu) else load_gpu(given)
        for name, path in known.items():
            if gpu.name in BUILTIN_GPUS and gpu.name != name:
                raise InputError(f"{path} was measured on {name}, not on {gpu.name}. Leave out --gpu, or that file.")
        return gpu
    for device, path in devices.items():
        if named[device] is None:
            raise InputError(f"{path} was measured on {device}, which is not built in. {_REMEDY}")
    if unnamed:
        raise InputError(f"{unnamed[0]} does not say which GPU it was measured on. {_REMEDY}")
    return BUILTIN_GPUS[next(iter(known))]


def named_gpu(device: str) -> Gpu:
    """By a driver's name, a built-in one, or the path of a spec sheet."""
    return (not device.endswith(".toml") and recognise(device)) or load_gpu(device)


def check_same_gpu(device: str, given: Gpu) -> None:
    """Refuse a measurement that names another GPU. A spec sheet may stand for any that is not built in."""
    known = recognise(device)
    if known.name != given.name if known else device and given.name in BUILTIN_GPUS:
        raise InputError(f"It ran on {device}, not on {given.name}. Give that GPU, or costs for it.")


def recognise(device: str) -> Gpu | None:
    """The built-in GPU that a driver's name, such as `NVIDIA A100-SXM4-80GB`, stands for."""
    words = re.findall("[a-z0-9]+", device.lower())
    phrases = {"".join(words[start : start + length]) for start in range(len(words)) for length in (1, 2, 3)}
    gpu = next((gpu for name, gpu in BUILTIN_GPUS.items() if name in phrases), None)
    if gpu is None or _OTHER_BOARDS & set(words):
        return None
    stated_gib = [int(word[:-2]) for word in words if re.fullmatch(r"\d+gb", word)]
    if not all(math.isclose(gib, gpu.memory_bytes / GIB, rel_tol=_ROUNDED_MEMORY) for gib in stated_gib):
        return None
    return BUILTIN_GPUS.get(f"{gpu.name}-workstation", gpu) if "workstation" in words else gpu
