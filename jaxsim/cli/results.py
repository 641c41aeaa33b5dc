"""How every command ends."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from jaxsim.cli import status

if TYPE_CHECKING:
    from jaxsim.report.document import Report


def deliver(report: "Report", as_json: bool, page: Path | None, written: Sequence[Path | None] = ()) -> None:
    """Write the `page` if one is asked for, and print the report or its summary.

    `written` are the command's other files, to tell of.
    """
    if page is not None:
        status.update("Drawing the report")
        report.save(page)
    if as_json:
        typer.echo(json.dumps(report.summary, allow_nan=False))
    else:
        report.print()
        if paths := [str(path) for path in (*written, page) if path is not None]:
            typer.echo(f"Wrote {', '.join(paths)}.")
