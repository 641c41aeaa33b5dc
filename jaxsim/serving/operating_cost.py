"""What a deployment costs to run, in dollars and watts, with its share of the network."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsim.module import Module
from jaxsim.programs import KeptJit, allow_as_outputs
from jaxsim.serving.statistics import ratio
from jaxsim.topology import Fabric, Prices, bill_of_materials

_HOURS_A_YEAR = 8766
_SECONDS_AN_HOUR = 3600


class DeploymentPrices(Module):
    """The prices and power of a deployment's GPUs and network.

    Attributes:
        gpu_usd_per_hour: For one GPU with its host. None if it is not known; results then have no dollars.
        gpu_power_w: What one GPU draws. None if it is not known; results then have no watts.
        amortization_years: The time over which the network's purchase price is written off, evenly.
        network: The prices and power of the network's parts.
    """

    gpu_usd_per_hour: Float[Array | np.ndarray, "..."] | None
    gpu_power_w: Float[Array | np.ndarray, "..."] | None
    amortization_years: Float[Array | np.ndarray, "..."]
    network: Prices


class OperatingCost(NamedTuple):
    """What a deployment costs to run. Nothing is static, so all deployments share a compilation.

    Attributes:
        gpus: How many it has.
        usd_per_hour: For the GPUs and the network. None if the GPU has no price.
        power_w: Of the GPUs and the network. None if the GPU's power is not known.
        network_usd_per_hour: The network's part of `usd_per_hour`.
        network_power_w: The network's part of `power_w`.
    """

    gpus: ArrayLike
    usd_per_hour: ArrayLike | None
    power_w: ArrayLike | None
    network_usd_per_hour: ArrayLike
    network_power_w: ArrayLike

    def plus(self, other: "OperatingCost") -> "OperatingCost":
        """The cost of both together. A figure that either lacks is None."""
        pairs: Any = zip(self, other, strict=True)
        sums: list[Any] = [None if ours is None or theirs is None else ours + theirs for ours, theirs in pairs]
        return OperatingCost(*sums)


allow_as_outputs(OperatingCost)


@KeptJit
def operating_cost_of(gpus: ArrayLike, prices: DeploymentPrices, fabric: Fabric) -> OperatingCost:
    """The cost of `gpus`, each of which bears an equal part of the fabric's bill and draws its power throughout."""
    bill, share = bill_of_materials(fabric, prices.network), gpus / fabric.gpus
    usd_per_hour = share * bill.total_cost_usd / (prices.amortization_years * _HOURS_A_YEAR)
    power_w = share * bill.total_power_w
    total_usd_per_hour = None if prices.gpu_usd_per_hour is None else gpus * prices.gpu_usd_per_hour + usd_per_hour
    total_power_w = None if prices.gpu_power_w is None else gpus * prices.gpu_power_w + power_w
    return OperatingCost(gpus, total_usd_per_hour, total_power_w, usd_per_hour, power_w)


@jax.jit
def operating_cost_summary(operating_cost: OperatingCost, output_throughput: Float[Array, ""]) -> dict[str, Array]:
    """A result's keys for GPUs, dollars and joules, at this many output tokens a second.

    Without any output, the cost of a token is infinite.
    """
    has_output = output_throughput > 0
    million_s = 1e6 / jnp.where(has_output, output_throughput, 1)
    summary = {name: value for name, value in operating_cost._asdict().items() if value is not None}
    summary["output_throughput_per_gpu"] = output_throughput / operating_cost.gpus
    if operating_cost.usd_per_hour is not None:
        summary["usd_per_million_tokens"] = jnp.where(
            has_output, operating_cost.usd_per_hour / _SECONDS_AN_HOUR * million_s, jnp.inf
        )
    if operating_cost.power_w is not None:
        summary["joules_per_million_tokens"] = jnp.where(has_output, operating_cost.power_w * million_s, jnp.inf)
    return summary


def per_resource(name: str, request_rate: Array, operating_cost: OperatingCost) -> dict[str, Array]:
    """A request rate per GPU, per watt and per dollar, as far as those are known, under keys such as `NAME_per_gpu`.

    The first two are in requests a second, and the last in requests.
    """
    usd_per_s = None if operating_cost.usd_per_hour is None else operating_cost.usd_per_hour / _SECONDS_AN_HOUR
    spent = {"gpu": operating_cost.gpus, "usd": usd_per_s, "watt": operating_cost.power_w}
    return {f"{name}_per_{unit}": ratio(request_rate, each) for unit, each in spent.items() if each is not None}
