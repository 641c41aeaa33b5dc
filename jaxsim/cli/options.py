"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsim.settings import SERVING_SETTINGS


def output(text: str, *names: str) -> Any:
    """An option in the "Results" panel, with its help `text` and, if they are not its parameter's, its `names`."""
    return typer.Option(*names, help=text, rich_help_panel="Results")


def files_among(*names: str | Path | None) -> list[Path | None]:
    """The existing files among the values of options that take a name or a file."""
    return [Path(name) for name in names if name and Path(name).is_file()]


Model = Annotated[str, typer.Option(help=SERVING_SETTINGS["model"].help)]
Gpu = Annotated[str | None, typer.Option(help=SERVING_SETTINGS["gpu"].help)]
Costs = Annotated[Path | None, typer.Option(help=SERVING_SETTINGS["costs"].help)]
Goodput = Annotated[
    list[str] | None, output("An SLO in milliseconds, such as ttft:500, tpot:50 or e2el:20000. Repeatable.")
]
Json = Annotated[bool, output("Print one JSON object.", "--json")]
ReportFile = Annotated[Path | None, output("Write an HTML page of the results, with plots.", "--report")]
