"""What a fabric takes to build: switches, transceivers, dollars and watts."""

import equinox as eqx
import jax.numpy as jnp

from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.topology import clos
from jaxsim.topology.fabric import Fabric
from jaxsim.topology.group import Values
from jaxsim.topology.link import as_float

PRICED_BYTES_PER_S = 50e9  # Prices are for 400 Gb/s.


class Prices(Module):
    """Each is for 400 Gb/s. The first four reproduce the Rail-only paper's savings; the rest are assumptions."""

    switch_port_usd: Values = eqx.field(converter=as_float, default=694.0)
    switch_port_w: Values = eqx.field(converter=as_float, default=18.0)
    transceiver_usd: Values = eqx.field(converter=as_float, default=199.0)
    transceiver_w: Values = eqx.field(converter=as_float, default=9.0)
    # For each GPU and each doubling of its HB domain, as the depth of a switched network grows with the logarithm.
    hb_doubling_usd: Values = eqx.field(converter=as_float, default=100.0)
    hb_doubling_w: Values = eqx.field(converter=as_float, default=2.0)
    bandwidth_exponent: Values = eqx.field(converter=as_float, default=1.0)  # All grow as this power of bandwidth.


def make_prices(**values: float | None) -> Prices:
    """Checked, from host values. Those that are None keep their defaults."""
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        check_price(name, value)
    return Prices(**{name: as_float(value) for name, value in given.items()})


def check_price(name: str, value: float) -> None:
    most = 4 if name == "bandwidth_exponent" else 1e9
    if not 0 <= value <= most:
        raise InputError(f"--{name.replace('_', '-')} is {value}; give a number from 0 to {most:,.0f}.")


class Bill(Module):
    """Counts are whole numbers. `cost_usd` and `power_w` are the NIC network's alone, as the paper counts them."""

    tiers: Values
    switches: Values
    transceivers: Values
    cost_usd: Values
    power_w: Values
    hb_cost_usd: Values
    hb_power_w: Values

    @property
    def total_cost_usd(self) -> Values:
        return self.cost_usd + self.hb_cost_usd

    @property
    def total_power_w(self) -> Values:
        return self.power_w + self.hb_power_w


def bill_of_materials(fabric: Fabric, prices: Prices | None = None) -> Bill:
    """Values are exact. Derivatives follow the trend through a step in tiers that is within a factor of two."""
    prices = prices or Prices()
    tiers = clos.tiers(fabric.endpoints, fabric.radix, fabric.oversubscription)
    links_between_switches = (tiers - 1) * clos.rounded_up(fabric.gpus / fabric.oversubscription)
    # Rails may share a switch, so only the total is rounded. But without uplinks, a rail cannot straddle two.
    packed = (fabric.gpus + 2 * links_between_switches) / fabric.radix
    needed = jnp.where(fabric.has_uplinks, packed, fabric.gpus / fabric.gpus_per_leaf)
    switches = clos.with_slope_of(packed, clos.rounded_up(needed))
    transceivers = 2 * (fabric.gpus + links_between_switches)
    ports = switches * fabric.radix

    nic_scale = (fabric.nic.bandwidth_bytes_per_s / PRICED_BYTES_PER_S) ** prices.bandwidth_exponent
    hb_scale = (fabric.hb.bandwidth_bytes_per_s / PRICED_BYTES_PER_S) ** prices.bandwidth_exponent
    hb_doublings = fabric.gpus * jnp.log2(fabric.hb_domain_size) * hb_scale
    return Bill(
        tiers,
        switches,
        transceivers,
        nic_scale * (ports * prices.switch_port_usd + transceivers * prices.transceiver_usd),
        nic_scale * (ports * prices.switch_port_w + transceivers * prices.transceiver_w),
        hb_doublings * prices.hb_doubling_usd,
        hb_doublings * prices.hb_doubling_w,
    )
