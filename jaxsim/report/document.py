"""What a command has to say, described once for both the terminal and the page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsim.files import write_whole
from jaxsim.report.charts import finished

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    """Cells are text, already formatted. A short row is filled with blanks."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    text_columns: int = 1  # These come first and align left. The rest are numbers.
    page_only: bool = False


@dataclass(frozen=True)
class Plot:
    """Drawn only for the page, so a command without `--report` never imports matplotlib."""

    title: str
    draw: Callable[[], "Figure"]
    caption: str = ""


@dataclass(frozen=True)
class Headline:
    """A few figures in large type, by label, on the page only."""

    figures: Mapping[str, str]


@dataclass(frozen=True)
class Heading:
    """Starts a section, on the page only."""

    text: str


Block = str | Table | Plot | Headline | Heading


@dataclass(frozen=True)
class Report:
    """A title, then lines of text, tables and plots. All text is shown as it is, and never read as markup."""

    title: str
    blocks: Sequence[Block]
    summary: dict[str, Any] = field(default_factory=dict, repr=False)  # What `--json` prints.

    def print(self) -> None:
        """The text and tables, on standard output."""
        from jaxsim.report.terminal import print_report

        print_report(self)

    def html(self) -> str:
        """One page that needs no network and no other file."""
        from jaxsim.report.page import page

        return page(self)

    def save(self, path: str | Path) -> None:
        write_whole(path, self.html())

    def figures(self) -> dict[str, "Figure"]:
        """The page's plots, by title."""
        return {block.title: finished(block.draw()) for block in self.blocks if isinstance(block, Plot)}


def number_table(corner: str, rows: Mapping[str, Mapping[str, Any]], number_format: str, title: str = "") -> Table:
    """From numbers by row and then by column."""
    cells = [[label, *(format(value, number_format) for value in row.values())] for label, row in rows.items()]
    return Table([corner, *next(iter(rows.values()), ())], cells, title)
