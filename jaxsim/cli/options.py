"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def output(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Results")


def files_among(*names: str | Path | None) -> list[Path | None]:
    """Of options that take a name or a file, those that are files."""
    return [Path(name) for name in names if name and Path(name).is_file()]


Model = Annotated[str, typer.Option(help="A built-in name, a Hugging Face id, or a config.json or its folder.")]
Gpu = Annotated[str | None, typer.Option(help="A built-in name such as h200, or a .toml spec sheet.")]
Costs = Annotated[Path | None, typer.Option(help="A cost file from `jaxsim fit` or `jaxsim calibrate`.")]
Goodput = Annotated[
    list[str] | None, output("An SLO in milliseconds, such as ttft:500, tpot:50 or e2el:20000. Repeatable.")
]
Json = Annotated[bool, output("Print one JSON object.", "--json")]
ReportFile = Annotated[Path | None, output("Write an HTML page of the results, with plots.", "--report")]
