"""Printing a command's report or JSON, with the notes that its readers made."""

import contextlib
import dataclasses
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import jaxsim
from jaxsim.cli import status
from jaxsim.errors import InputNote

_notes: dict[str, InputNote] = {}


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Collect `InputNote` warnings for `deliver`. Other warnings are shown as usual."""
    show = warnings.showwarning

    def keep(message: Warning | str, *where: Any) -> None:
        if isinstance(message, InputNote):
            _notes[str(message)] = message
        else:
            show(message, *where)

    with warnings.catch_warnings(action="always", category=InputNote):
        warnings.showwarning = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            _notes.clear()


def deliver(
    report: "jaxsim.report.Report", as_json: bool, page: Path | None, written: Sequence[Path | None] = ()
) -> None:
    """End a command: print its report, and write its page.

    Args:
        report: The results. The notes that `noting` collected are added to it.
        as_json: Print its summary as one JSON object, and not its tables.
        page: Where to write it as HTML, or None.
        written: The other files that the command wrote, which the last line names. None is skipped.
    """
    if _notes:
        left_out = sum((Counter(note.left_out) for note in _notes.values()), Counter[str]())
        more = {"notes": [*_notes, *report.summary.get("notes", ())], "rows_left_out": dict(left_out)}
        report = dataclasses.replace(report, blocks=[*_notes, *report.blocks], summary=report.summary | more)
    if page is not None:
        status.update("Drawing the report")
        report.save(page)
    if as_json:
        typer.echo(json.dumps(report.summary, allow_nan=False))
    else:
        report.print()
        if paths := [str(path) for path in (*written, page) if path is not None]:
            typer.echo(f"Wrote {', '.join(paths)}.")
