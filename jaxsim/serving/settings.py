"""The settings that `Deployment.replace` takes: where each is kept, and what it may be."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike

from jaxsim.costs import Calibration, KernelCosts
from jaxsim.costs.numbers import as_float
from jaxsim.errors import InputError, check_type
from jaxsim.serving.scheduler import Scheduler
from jaxsim.specs import parse_bandwidth, parse_duration
from jaxsim.topology import Prices

Place = tuple[str, ...]  # Attributes or keys, from the deployment down.


def _fields_of(kind: Any, *place: str) -> dict[str, Place]:
    return {field.name: (*place, field.name) for field in dataclasses.fields(kind)}


# Real numbers, which have derivatives. A GPU's speeds are such numbers too, but differ from one to the next.
NUMBERS: dict[str, Place] = {
    **_fields_of(Calibration, "calibration"),
    "hb_domain_size": ("fabric", "hb_domain_size"),
    "hb_bandwidth": ("fabric", "hb", "bandwidth_bytes_per_s"),
    "hb_latency": ("fabric", "hb", "latency_s"),
    "nic_bandwidth": ("fabric", "nic", "bandwidth_bytes_per_s"),
    "nic_latency": ("fabric", "nic", "latency_s"),
    "oversubscription": ("fabric", "oversubscription"),
    "router_load_weight": ("router", "load_weight_tokens"),
    "gpu_usd_per_hour": ("prices", "gpu_usd_per_hour"),
    "gpu_power_w": ("prices", "gpu_power_w"),
    "amortization_years": ("prices", "amortization_years"),
    **_fields_of(Prices, "prices", "network"),
}
OTHERS: dict[str, Place] = {
    **_fields_of(Scheduler, "scheduler"),
    "kernels": ("kernels",),
    "calibration": ("calibration",),
    "fabric": ("fabric", "kind"),
    "router": ("router", "policy"),
    "prices": ("prices", "network"),
}
_CLASSES: dict[str, type] = {
    "kernels": KernelCosts,
    "calibration": Calibration,
    "prices": Prices,
    "fabric": str,
    "router": str,
}
_SWITCHES = ("enable_chunked_prefill", "enforce_eager", "enable_prefix_caching", "async_scheduling")
_PARSERS = {
    **dict.fromkeys(("hb_bandwidth", "nic_bandwidth"), parse_bandwidth),
    **dict.fromkeys(("hb_latency", "nic_latency"), parse_duration),
}
_FROM_ONE = ("hb_domain_size", "oversubscription")
_ABOVE_ZERO = (
    "hb_bandwidth",
    "nic_bandwidth",
    "memory_bandwidth",
    "bf16_flops",
    "fp8_flops",
    "fp4_flops",
    "amortization_years",
)


def value_at(tree: Any, place: Place) -> Any:
    return functools.reduce(lambda node, key: node[key] if isinstance(node, dict) else getattr(node, key), place, tree)


def replaced(tree: Any, changes: dict[Place, Any]) -> Any:
    """Unlike `equinox.tree_at`, it sets static fields too, runs converters, and visits only what changes."""
    tree, by_key = changes.get((), tree), dict[str, dict[Place, Any]]()
    for place, value in changes.items():
        if place:
            by_key.setdefault(place[0], {})[place[1:]] = value
    parts = {key: replaced(value_at(tree, (key,)), below) for key, below in by_key.items()}
    if not parts:
        return tree
    return tree | parts if isinstance(tree, dict) else dataclasses.replace(tree, **parts)


def number(name: str, value: Any) -> Any:
    """Checked, unless it is traced. A link's figures may be text with a unit."""
    if name in _PARSERS and isinstance(value, str):
        value = _PARSERS[name](value)
    if _kind_of(value) not in "iuf":
        raise InputError(f"{name} is {value!r:.60}; give a number.")
    check_amount(name, value)
    return as_float(value)


def other(name: str, value: Any) -> Any:
    """One of `OTHERS`, if it is of the right type. A limit's range is checked when it is simulated."""
    if name in _CLASSES:
        if name != "fabric" or _kind_of(value) not in "iu":  # An index into `FABRICS` can be traced.
            check_type(name, value, _CLASSES[name])
    elif name in _SWITCHES:
        if _kind_of(value) != "b":
            check_type(name, value, bool)
    elif _kind_of(value) not in "iu" and not (name == "long_prefill_token_threshold" and value is None):
        raise InputError(f"{name} must be a whole number, not {value!r:.60}. It has no derivative, but can be vmapped.")
    return value


def _kind_of(value: Any) -> str:
    """NumPy's letter for the type of its elements."""
    return (value if isinstance(value, Tracer) else np.asarray(value)).dtype.kind


def check_amount(name: str, value: ArrayLike) -> None:
    if not isinstance(value, Tracer):
        amount, least = np.asarray(value), int(name in _FROM_ONE)
        if not np.all((amount > 0 if name in _ABOVE_ZERO else amount >= least) & (amount < math.inf)):
            bound = "above 0" if name in _ABOVE_ZERO else f"of at least {least}"
            raise InputError(f"{name} is {amount}; give a finite number {bound}.")
