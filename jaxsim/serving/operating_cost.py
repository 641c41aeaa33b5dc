"""What a deployment costs to run, in dollars and watts, with its share of the network."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.module import Module
from jaxsim.programs import KeptJit, allow_as_outputs
from jaxsim.serving.statistics import ratio
from jaxsim.specs import Gpu
from jaxsim.topology import Fabric, Prices, bill_of_materials

# Assumptions, not quotations: round figures for a GPU with its host and electricity, without any network.
ASSUMED_USD_PER_HOUR = {
    **{"a100": 1.5, "a800": 1.5, "h20": 1.5, "h100": 2.5, "h800": 2.5, "h200": 3.0, "b200": 5.0, "gb200": 6.0},
    **{"rtx4090": 0.5, "l40s": 1.0, "rtxpro6000": 1.5, "rtxpro6000-workstation": 1.5},
}
_HOURS_A_YEAR = 8766


class DeploymentPrices(Module):
    """The network is bought, at `network`'s prices, and written off evenly over `amortization_years`."""

    gpu_usd_per_hour: Float[Array, ""] | None  # None if it is not known. There are then no dollars,
    gpu_power_w: Float[Array, ""] | None  # and here no watts.
    amortization_years: Float[Array, ""]
    network: Prices


def assumed_usd_per_hour(gpu: Gpu) -> float | None:
    """None for a GPU that is not built in."""
    return ASSUMED_USD_PER_HOUR.get(gpu.name)


class OperatingCost(NamedTuple):
    """The totals include the network's part. Nothing is static, so all deployments share a compilation."""

    gpus: ArrayLike
    usd_per_hour: ArrayLike | None  # None without a GPU's price,
    power_w: ArrayLike | None  # or without its watts.
    network_usd_per_hour: ArrayLike
    network_power_w: ArrayLike

    def plus(self, other: "OperatingCost") -> "OperatingCost":
        pairs: Any = zip(self, other, strict=True)
        sums: list[Any] = [None if ours is None or theirs is None else ours + theirs for ours, theirs in pairs]
        return OperatingCost(*sums)


allow_as_outputs(OperatingCost)


@KeptJit
def operating_cost_of(gpus: ArrayLike, prices: DeploymentPrices, fabric: Fabric) -> OperatingCost:
    """Each GPU bears an equal part of the whole fabric's bill, and draws its rated power throughout."""
    bill, share = bill_of_materials(fabric, prices.network), gpus / fabric.gpus
    usd_per_hour = share * bill.total_cost_usd / (prices.amortization_years * _HOURS_A_YEAR)
    power_w = share * bill.total_power_w
    total_usd_per_hour = None if prices.gpu_usd_per_hour is None else gpus * prices.gpu_usd_per_hour + usd_per_hour
    total_power_w = None if prices.gpu_power_w is None else gpus * prices.gpu_power_w + power_w
    return OperatingCost(gpus, total_usd_per_hour, total_power_w, usd_per_hour, power_w)


@jax.jit
def operating_cost_summary(operating_cost: OperatingCost, output_throughput: Float[Array, ""]) -> dict[str, Array]:
    """Tokens are output tokens. Without any, the cost of one is infinite."""
    has_output = output_throughput > 0
    million_s = 1e6 / jnp.where(has_output, output_throughput, 1)
    summary = {name: value for name, value in operating_cost._asdict().items() if value is not None}
    summary["output_throughput_per_gpu"] = output_throughput / operating_cost.gpus
    if operating_cost.usd_per_hour is not None:
        summary["usd_per_million_tokens"] = jnp.where(
            has_output, operating_cost.usd_per_hour / 3600 * million_s, jnp.inf
        )
    if operating_cost.power_w is not None:
        summary["joules_per_million_tokens"] = jnp.where(has_output, operating_cost.power_w * million_s, jnp.inf)
    return summary


def per_resource(name: str, request_rate: Array, operating_cost: OperatingCost) -> dict[str, Array]:
    """`name` per GPU and per watt, in requests a second, and per dollar, in requests; of those that are known."""
    usd_per_s = None if operating_cost.usd_per_hour is None else operating_cost.usd_per_hour / 3600
    spent = {"gpu": operating_cost.gpus, "usd": usd_per_s, "watt": operating_cost.power_w}
    return {f"{name}_per_{unit}": ratio(request_rate, each) for unit, each in spent.items() if each is not None}
