"""The line on a terminal's standard error that says what a command is doing."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

_showing: list["Progress"] = []


def update(stage: str, done: float = 0, total: float | None = None) -> None:
    """Name the present stage. With a `total`, a bar shows how much of it is `done`, and the time left."""
    for progress in _showing:
        task = progress.tasks[0]
        if (stage, total) != (task.description, task.total):
            progress.remove_task(task.id)
            progress.add_task(stage, total=total, completed=int(done))
        else:
            progress.update(task.id, completed=done)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Show the line until the block ends or writes to standard output. Nothing is shown off a terminal."""
    if not sys.stderr.isatty():
        yield
        return

    from rich import progress as bars
    from rich.console import Console

    progress = bars.Progress(
        bars.SpinnerColumn("line"),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # Rich would send it to standard error.
        refresh_per_second=5,
    )
    progress.add_task("Working", total=None)
    if not progress.console.is_interactive:  # It cannot redraw a line.
        print("Working...", file=sys.stderr)
        yield
        return
    _showing.append(progress)
    try:
        with progress, contextlib.redirect_stdout(_BeforeWriting(sys.stdout, progress.stop)):
            yield
    finally:
        _showing.remove(progress)


class _BeforeWriting:
    """A stream that calls `prepare` before text goes into it."""

    def __init__(self, stream: TextIO, prepare: Callable[[], None]) -> None:
        self._stream, self._prepare = stream, prepare

    def write(self, text: str) -> int:
        self._prepare()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
