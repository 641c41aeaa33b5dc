"""How every command ends."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from jaxsim.cli import status

if TYPE_CHECKING:
    from jaxsim.report.document import Report


def deliver(report: "Report", as_json: bool, page: Path | None) -> None:
    """Write the `page` if one is asked for, and print the report or its summary."""
    if page is not None:
        status.update("Drawing the report")
        report.save(page)
    if as_json:
        typer.echo(json.dumps(report.summary, allow_nan=False))
    else:
        report.print()
        if page is not None:
            typer.echo(f"Wrote {page}.")
