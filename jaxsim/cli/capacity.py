"""`jaxsim capacity`."""

from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options, status
from jaxsim.cli.flags import with_flags
from jaxsim.cli.results import deliver
from jaxsim.cli.serving_flags import DEPLOYMENT, LOAD, input_files
from jaxsim.errors import InputError
from jaxsim.files import check_outputs


def _limit(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Limits. Without any, the queue must not grow")


@with_flags(deployed=DEPLOYMENT, load=LOAD)
def capacity(
    deployed: dict[str, Any],
    load: dict[str, Any],
    limit: Annotated[list[str] | None, _limit("On a statistic, such as p99_ttft_ms:500. Repeatable.")] = None,
    goodput: Annotated[list[str] | None, _limit("On each request, in milliseconds: ttft:500. Repeatable.")] = None,
    attainment: Annotated[float | None, _limit("The share that must meet --goodput. By default 0.9.")] = None,
    fewest_gpus: Annotated[
        bool, options.output("Keep the load's rate, and find the fewest replicas that carry it.", "--fewest-gpus")
    ] = False,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Find the highest request rate that keeps the limits. The exit status is 1 if none does."""
    from jaxsim.serving.load import slo_of, workload_of
    from jaxsim.serving.rate_search import sent_rate
    from jaxsim.serving.slo_limits import limits_of

    if attainment is not None and not goodput:
        raise InputError("--attainment needs an SLO, such as --goodput ttft:500.")
    if fewest_gpus and "replicas" in deployed:
        raise InputError("--fewest-gpus chooses the replicas. Leave --replicas out.")
    deployment, slo = jaxsim.serving.deployment_of(**deployed), slo_of(goodput)
    limits: dict[str, Any] = limits_of(limit or [])
    if attainment is not None:
        limits["attainment"] = attainment
    check_outputs([report], inputs=input_files(deployed, load))
    if not fewest_gpus and "trace" not in load:
        load.setdefault("request_rate", 1.0)  # The search scales it, so any finite rate will do.
    workload = workload_of(**load)

    status.update("Searching")
    if fewest_gpus:
        sized = jaxsim.fewest_gpus(deployment, workload, slo, **limits)  # type: ignore[arg-type]
        result = jaxsim.simulate(sized, workload, slo)
        deliver(jaxsim.report.sizing_report(sized, float(sent_rate(workload)), result), as_json, report)
        return
    found = jaxsim.capacity(deployment, workload, slo, **limits)
    run = jaxsim.simulate(deployment, workload.at_rate(found.rate_scale), slo) if found.request_rate else None
    deliver(jaxsim.report.capacity_report(deployment, found, run), as_json, report)
    raise typer.Exit(0 if found.request_rate else 1)
