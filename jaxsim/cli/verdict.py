"""`jaxsim verdict`."""

from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options, status
from jaxsim.cli.flags import Flag, panel, with_flags
from jaxsim.cli.measured import QUEUE_WAIT, SETTINGS, Measured, check_files
from jaxsim.cli.results import deliver

_RULES = panel(
    "Rules. Names may have wildcards, and their flags can be repeated",
    Flag("targets", list[str], "A cell that must improve.", ("--target",)),
    Flag("improve", list[str], "A statistic that must improve in each target. By default mean_ttft_ms, p99_ttft_ms."),
    Flag("improve_by_points", float, "By this many points of absolute bias. By default 5.", ("--improve-by",)),
    Flag("guard", list[str], "A statistic that may not worsen in any cell. By default, those of TTFT and E2E."),
    Flag("worsen_by_points", float, "By more than this many points. By default 5.", ("--worsen-by",)),
    Flag("ignore_diagnostic", bool, "Do not guard the diagnostic cells.", ("--ignore-diagnostic",)),
    QUEUE_WAIT,
)


@with_flags(settings=(*_RULES, *SETTINGS))
def verdict(
    measured: Measured,
    baseline: Annotated[str, typer.Option(help="The cost file in use, or a GPU for its built-in costs.")],
    candidate: Annotated[str, typer.Option(help="The one that would replace it.")],
    settings: dict[str, Any],
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Judge a change of costs over a matrix of measured cells. The exit status is 0 if it passes, and 1 if not."""
    check_files([report], [*measured, *filter(None, options.files_among(baseline, candidate))], settings)
    judged = jaxsim.verdict(measured, baseline, candidate, progress=status.update, **settings)
    deliver(jaxsim.report.verdict_report(judged), as_json, report)
    if not judged.passed:
        raise typer.Exit(1)
