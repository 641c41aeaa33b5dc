"""A command's report: described once as blocks, and shown on the terminal or as one HTML page.

rich and matplotlib are imported only by what uses them, so a command with `--json` loads neither.
"""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsim.files import write_whole
from jaxsim.report.charts import finished

if TYPE_CHECKING:
    import rich.table
    from matplotlib.figure import Figure

MAX_TABLE_ROWS = 1000  # On a page.

# The browser is told to fetch nothing and to run nothing, whatever the page holds.
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<h1>{title}</h1>
{blocks}
<footer>Made by jaxsim {version}</footer>
</body>
</html>
"""
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.image_inline": True, "svg.hashsalt": "jaxsim"}
_POINTS_PER_INCH = 72
_UNLIMITED_WIDTH = 10_000  # In characters, for output that is not a terminal.


@dataclass(frozen=True)
class Table:
    """A table of text that is already formatted.

    Attributes:
        headings: The heading of each column.
        rows: The cells of each row. A short row is filled with blanks.
        title: A line above the table. By default, none.
        text_columns: How many of the first columns align left, 1 by default. The rest are numbers, and align right.
        page_only: Whether to leave it out on the terminal. The default is False.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    text_columns: int = 1
    page_only: bool = False


@dataclass(frozen=True)
class Plot:
    """A figure, which is drawn only if a page is made.

    Attributes:
        title: The heading above it.
        draw: A function that draws it.
        caption: Text under it. By default, none.
    """

    title: str
    draw: Callable[[], "Figure"]
    caption: str = ""


@dataclass(frozen=True)
class Headline:
    """A few figures in large type, by label, on the page only."""

    figures: Mapping[str, str]


@dataclass(frozen=True)
class Heading:
    """The heading of a section, on the page only."""

    text: str


Block = str | Table | Plot | Headline | Heading


@dataclass(frozen=True)
class Report:
    """A command's results, to print, to save as a page or to read as numbers.

    Attributes:
        title: Its first line.
        blocks: Its lines of text, tables and plots, in order. All text is shown as it is, and never read as markup.
        summary: The numbers behind it, as the command's `--json` prints them. By default, none.
    """

    title: str
    blocks: Sequence[Block]
    summary: dict[str, Any] = field(default_factory=dict, repr=False)

    def print(self) -> None:
        """Print the text and tables on standard output."""
        _print(self)

    def html(self) -> str:
        """Return the report as one HTML page that needs no network and no other file."""
        return _page(self)

    def save(self, path: str | Path) -> None:
        """Write the HTML page, whole or not at all.

        Args:
            path: The file to write.
        """
        write_whole(path, self.html())

    def figures(self) -> dict[str, "Figure"]:
        """Draw the page's plots, and return the matplotlib figures by title."""
        return {block.title: finished(block.draw()) for block in self.blocks if isinstance(block, Plot)}


def number_table(corner: str, rows: Mapping[str, Mapping[str, Any]], number_format: str, title: str = "") -> Table:
    """A table of numbers that are given by row and then by column. `corner` heads the column of the rows' labels."""
    cells = [[label, *(format(value, number_format) for value in row.values())] for label, row in rows.items()]
    return Table([corner, *next(iter(rows.values()), ())], cells, title)


def _print(report: Report) -> None:
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    follows_table = False
    for block in [report.title, *report.blocks]:
        if isinstance(block, str) and block:
            if follows_table:
                console.print()
            console.print(block, soft_wrap=True)
            follows_table = False
        elif isinstance(block, Table) and not block.page_only:
            console.print("\n" + block.title if block.title else "", style="bold", soft_wrap=True)
            roomy = _terminal_table(block, padding=1)
            width = console.measure(roomy, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
            console.print(roomy if width <= console.width else _terminal_table(block, padding=0))
            follows_table = True


def _terminal_table(table: Table, padding: int) -> "rich.table.Table":
    import rich.box
    import rich.table

    laid_out = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, padding=(0, padding), collapse_padding=True, pad_edge=False, show_edge=False
    )
    for index, heading in enumerate(table.headings):
        laid_out.add_column(heading, justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in table.rows:
        laid_out.add_row(*row)
    return laid_out


def _page(report: Report) -> str:
    from importlib import metadata, resources

    return _PAGE.format(
        title=escape(report.title),
        style=resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"),
        blocks="\n".join(map(_html_block, report.blocks)),
        version=metadata.version("jaxsim-llm"),
    )


def _html_block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"<h2>{escape(text)}</h2>"
        case Headline(figures):
            tiles = (f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>" for label, value in figures.items())
            return f"<dl>{''.join(tiles)}</dl>"
        case Table():
            return _html_table(block)
        case Plot(title, _, caption):
            return f"<figure><h3>{escape(title)}</h3>{_svg(block)}<figcaption>{escape(caption)}</figcaption></figure>"
        case _:
            return f"<p>{escape(block)}</p>"


def _html_table(table: Table) -> str:
    html = f"<h3>{escape(table.title)}</h3>" if table.title else ""
    head = _html_row(table, table.headings, "th")
    body = "".join(_html_row(table, cells, "td") + "\n" for cells in table.rows[:MAX_TABLE_ROWS])
    html += f'<div class="table"><table><thead>{head}</thead><tbody>\n{body}</tbody></table></div>'
    if len(table.rows) > MAX_TABLE_ROWS:
        html += f"<p>{len(table.rows) - MAX_TABLE_ROWS:,} more rows are not shown.</p>"
    return html


def _html_row(table: Table, cells: Sequence[str], tag: str) -> str:
    blanks = [""] * (len(table.headings) - len(cells))
    html = ""
    for column, cell in enumerate([*cells, *blanks]):
        attributes = ' class="text"' if column < table.text_columns else ""
        html += f"<{tag}{attributes}>{escape(cell)}</{tag}>"
    return f"<tr>{html}</tr>"


def _svg(plot: Plot) -> str:
    """A plot as an SVG element that scales with the page."""
    import matplotlib

    figure, text = finished(plot.draw()), io.StringIO()
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    width, height = _POINTS_PER_INCH * figure.get_size_inches()
    inside = text.getvalue().partition("<svg")[2].partition(">")[2]
    inside = re.sub(r"\n +", "\n", re.sub(r'<g id="\w+"', "<g", inside))  # Groups have the same ids in every figure.
    size = f'viewBox="0 0 {width:g} {height:g}" style="max-width: {1.5 * width:.0f}px"'
    return f'<svg role="img" aria-label="{escape(plot.title)}" {size}>{inside}'
