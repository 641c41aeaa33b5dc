"""A study's settings and metrics as text."""

from typing import Any

from jaxsim.specs.units import GIB

SHOWN = {
    "serving": ("output_throughput", "request_goodput", "p99_ttft_ms", "p99_tpot_ms", "usd_per_million_tokens"),
    "training": ("iteration_s", "mfu", "memory_gib", "network_cost_usd"),
}
_UNITS = {"bandwidth": (1e9, "GB/s"), "latency": (1e-6, "us"), "memory": (GIB, "GiB")}


def _unit(name: str) -> tuple[float, str]:
    return (1e9 / 8, "Gb/s") if name.endswith("nic_bandwidth") else _UNITS.get(name.rpartition("_")[2], (1, ""))


def heading(name: str) -> str:
    return "\n".join([*name.split("_"), _unit(name)[1]]).strip()


def cell(name: str, value: Any) -> str:
    """In the unit of its heading."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return value or ""
    value /= _unit(name)[0]
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def quantity(name: str, value: Any) -> str:
    """With its unit, if the name does not say it."""
    return cell(name, value) + _unit(name)[1]
