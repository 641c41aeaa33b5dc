"""`jaxsim optimize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options, status
from jaxsim.cli.results import deliver
from jaxsim.files import check_outputs


def _search(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Search")


def optimize(
    study: Annotated[Path, typer.Argument(help="A TOML file of settings, variables, objectives and constraints.")],
    trace: Annotated[Path | None, typer.Option(help="Serve this trace, in place of the study's requests.")] = None,
    seed: Annotated[int, _search("The search's seed. The load has its own, in the study.")] = 0,
    patience: Annotated[
        int | None, _search("Stop after this many designs that are no better. By default 16, and 8 for each variable.")
    ] = None,
    max_designs: Annotated[int, _search("Stop after this many in all.")] = 2000,
    exhaustive: Annotated[bool | None, _search("Try every design. By default, if there are few.")] = None,
    gradients: Annotated[
        bool | None, _search("Follow gradients. By default, in training or for several continuous variables.")
    ] = None,
    top: Annotated[int, options.output("How many designs to list.")] = 5,
    output: Annotated[Path | None, options.output("A .parquet or .csv file of all tried.", "--output", "-o")] = None,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Find a study's best design, or its Pareto front. The exit status is 1 if no design keeps the constraints."""
    from jaxsim.search.sweep_table import is_csv, write_table

    described = jaxsim.read_study(study)
    described = described if trace is None else described.with_trace(trace)
    check_outputs([output, report], inputs=[study, *described.files().values()])
    if output is not None:
        is_csv(output)  # Refuses any other name before the search.
    result = jaxsim.optimize(
        described,
        top=top,
        seed=seed,
        patience=patience,
        max_designs=max_designs,
        exhaustive=exhaustive,
        gradients=gradients,
        progress=status.update,
    )
    if output is not None:
        write_table(result.history, output)
    deliver(jaxsim.report.search_report(result), as_json, report, [output])
    raise typer.Exit(0 if result.feasible else 1)
