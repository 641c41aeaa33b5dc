"""What `jaxsim capacity` reports."""

from jaxsim.report.document import Headline, Report
from jaxsim.report.serving import serving_report
from jaxsim.serving import Capacity, Deployment, Disaggregated, Result


def capacity_report(deployment: Deployment | Disaggregated, found: Capacity, result: Result | None = None) -> Report:
    """Report the highest rate within limits, as `jaxsim capacity` does.

    Args:
        deployment: What was searched.
        found: What `jaxsim.capacity` returned for it.
        result: A run at that rate, whose `serving_report` then follows. By default, none.

    Returns:
        The report.
    """
    rate, scale, limit = float(found.request_rate), float(found.rate_scale), found.limited_by
    if not rate:
        title = f"No rate keeps the limits: {limit} is {found.summary[limit]:,.4g} even when nearly idle"
    else:
        beyond = "the queue would grow without end" if limit == "throughput" else f"{limit} breaks its limit"
        title = f"Capacity: {rate:,.4g} requests/s, or {scale:.4g} times the load's. Any faster, {beyond}"
    summary = {"capacity": rate, "capacity_per_gpu": rate / deployment.gpus, "rate_scale": scale, "limited_by": limit}
    if result is None:
        if limit in found.summary:
            summary[limit] = float(found.summary[limit])
        return Report(title, [], summary)
    return _above_run(title, {"Capacity": f"{rate:,.4g} requests/s", "Limited by": limit}, summary, deployment, result)


def sizing_report(deployment: Deployment, request_rate: float, result: Result) -> Report:
    """Report the fewest GPUs for a load, as `jaxsim capacity --fewest-gpus` does.

    Args:
        deployment: The smallest deployment that keeps the limits.
        request_rate: The load's requests per second.
        result: Its run under that load.

    Returns:
        The report, which goes on as `serving_report` does.
    """
    title = f"Fewest GPUs for {request_rate:,.4g} requests/s: {deployment.gpus:,}, as --replicas {deployment.replicas}"
    figures = {"GPUs": f"{deployment.gpus:,}", "Replicas": f"{deployment.replicas:,}"}
    return _above_run(title, figures, {"request_rate": request_rate}, deployment, result)


def _above_run(
    title: str, figures: dict[str, str], summary: dict, deployment: Deployment | Disaggregated, result: Result
) -> Report:
    """The report of a run, under another title and headline."""
    run = serving_report(deployment, result)
    return Report(title, [Headline(figures), run.title, *run.blocks], summary | run.summary)
