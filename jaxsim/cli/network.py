"""`jaxsim network`."""

import dataclasses
from typing import Annotated, Any

import typer

from jaxsim.cli import options
from jaxsim.cli.results import deliver
from jaxsim.files import check_outputs
from jaxsim.report.network import network_report
from jaxsim.topology import Prices, make_fabric, make_prices

_USUAL_PRICES = {field.name: field.default for field in dataclasses.fields(Prices)}


def _price(text: str, name: str) -> Any:
    return typer.Option(help=f"{text} By default {_USUAL_PRICES[name]:g}.", rich_help_panel="Prices, for 400 Gb/s")


def network(
    gpus: Annotated[int, typer.Option(help="In the whole cluster.")],
    hb_domain_size: Annotated[int | None, typer.Option(help="GPUs in an HB domain. By default, the GPU's.")] = None,
    radix: Annotated[int, typer.Option(help="Ports of a switch.")] = 64,
    oversubscription: Annotated[float, typer.Option(help="A leaf switch's ports down, for each port up.")] = 1.0,
    gpu: Annotated[str, typer.Option(help="Whose links to take: a built-in name or a .toml spec sheet.")] = "h100",
    hb_bandwidth: Annotated[str | None, typer.Option(help="Per GPU and one way, such as 450GB/s.")] = None,
    hb_latency: Annotated[str | None, typer.Option(help="Per hop, such as 2us.")] = None,
    nic_bandwidth: Annotated[str | None, typer.Option(help="Per GPU and one way, such as 400Gb/s.")] = None,
    nic_latency: Annotated[str | None, typer.Option(help="Per hop, such as 10us.")] = None,
    switch_port_usd: Annotated[float | None, _price("Dollars.", "switch_port_usd")] = None,
    switch_port_w: Annotated[float | None, _price("Watts.", "switch_port_w")] = None,
    transceiver_usd: Annotated[float | None, _price("Dollars.", "transceiver_usd")] = None,
    transceiver_w: Annotated[float | None, _price("Watts.", "transceiver_w")] = None,
    hb_doubling_usd: Annotated[
        float | None, _price("Per GPU, each time the HB domain doubles; an assumption.", "hb_doubling_usd")
    ] = None,
    hb_doubling_w: Annotated[float | None, _price("The same in watts; an assumption.", "hb_doubling_w")] = None,
    bandwidth_exponent: Annotated[
        float | None, _price("All grow as this power of bandwidth; an assumption.", "bandwidth_exponent")
    ] = None,
    failures: Annotated[
        bool, options.output("Add what a lost GPU, HB domain, NIC link or rail switch does.", "--failures")
    ] = False,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Compare rail-only, rail-optimized and plain Clos networks: switches, transceivers, dollars and watts."""
    check_outputs([report], inputs=options.files_among(gpu))
    fabric = make_fabric(
        gpu,
        gpus,
        hb_domain_size=hb_domain_size,
        hb_bandwidth=hb_bandwidth,
        hb_latency=hb_latency,
        nic_bandwidth=nic_bandwidth,
        nic_latency=nic_latency,
        radix=radix,
        oversubscription=oversubscription,
    )
    prices = make_prices(
        switch_port_usd=switch_port_usd,
        switch_port_w=switch_port_w,
        transceiver_usd=transceiver_usd,
        transceiver_w=transceiver_w,
        hb_doubling_usd=hb_doubling_usd,
        hb_doubling_w=hb_doubling_w,
        bandwidth_exponent=bandwidth_exponent,
    )
    deliver(network_report(fabric, prices, failures=failures), as_json, report)
