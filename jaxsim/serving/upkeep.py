"""What a deployment costs to run, in dollars and watts, with its share of the network."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsim.costs.numbers import as_float
from jaxsim.programs import KeptJit, allow_as_outputs
from jaxsim.specs import Gpu
from jaxsim.topology import Fabric, Prices, bill_of_materials

# Assumptions, not quotations: round figures for a GPU with its host and electricity, without any network.
ASSUMED_USD_PER_HOUR = {
    **{"a100": 1.5, "a800": 1.5, "h20": 1.5, "h100": 2.5, "h800": 2.5, "h200": 3.0, "b200": 5.0, "gb200": 6.0},
    **{"rtx4090": 0.5, "l40s": 1.0, "rtxpro6000": 1.5},
}
_ASSUMED_GPU_USD_PER_HOUR, _ASSUMED_GPU_POWER_W = 2.5, 700.0  # For any other.
_HOURS_A_YEAR = 8766


class Tariff(eqx.Module):
    """The network is bought, at `network`'s prices, and written off evenly over `amortization_years`."""

    gpu_usd_per_hour: Float[Array, ""] = eqx.field(converter=as_float)
    gpu_power_w: Float[Array, ""] = eqx.field(converter=as_float)
    amortization_years: Float[Array, ""] = eqx.field(converter=as_float)
    network: Prices


def assumed_usd_per_hour(gpu: Gpu) -> float:
    return ASSUMED_USD_PER_HOUR.get(gpu.name, _ASSUMED_GPU_USD_PER_HOUR)


def rated_power_w(gpu: Gpu) -> float:
    return gpu.power_w or _ASSUMED_GPU_POWER_W


class Upkeep(NamedTuple):
    """The totals include the network's part. Nothing is static, so all deployments share a compilation."""

    gpus: ArrayLike
    usd_per_hour: ArrayLike
    power_w: ArrayLike
    network_usd_per_hour: ArrayLike
    network_power_w: ArrayLike


allow_as_outputs(Upkeep)


@KeptJit
def upkeep_of(gpus: ArrayLike, tariff: Tariff, fabric: Fabric) -> Upkeep:
    """Each GPU bears an equal part of the whole fabric's bill, and draws its rated power throughout."""
    bill, share = bill_of_materials(fabric, tariff.network), gpus / fabric.gpus
    usd_per_hour = share * bill.total_cost_usd / (tariff.amortization_years * _HOURS_A_YEAR)
    power_w = share * bill.total_power_w
    totals = gpus * tariff.gpu_usd_per_hour + usd_per_hour, gpus * tariff.gpu_power_w + power_w
    return Upkeep(gpus, *totals, usd_per_hour, power_w)


@jax.jit
def upkeep_summary(upkeep: Upkeep, output_throughput: Float[Array, ""]) -> dict[str, Array]:
    """Tokens are output tokens. Without any, the cost of one is infinite."""
    has_output = output_throughput > 0
    million_s = 1e6 / jnp.where(has_output, output_throughput, 1)
    return upkeep._asdict() | {
        "output_throughput_per_gpu": output_throughput / upkeep.gpus,
        "usd_per_million_tokens": jnp.where(has_output, upkeep.usd_per_hour / 3600 * million_s, jnp.inf),
        "joules_per_million_tokens": jnp.where(has_output, upkeep.power_w * million_s, jnp.inf),
    }
