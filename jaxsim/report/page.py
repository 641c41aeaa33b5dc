"""A report as one HTML page, with its plots inline."""

import io
import re
import warnings
from collections.abc import Sequence
from html import escape
from importlib import metadata, resources

import matplotlib

from jaxsim.report.charts import finished
from jaxsim.report.document import Block, Heading, Headline, Plot, Report, Table

MAX_TABLE_ROWS = 1000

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


def page(report: Report) -> str:
    return _PAGE.format(
        title=escape(report.title),
        style=resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"),
        blocks="\n".join(map(_element, report.blocks)),
        version=metadata.version("jaxsim-llm"),
    )


def _element(block: Block) -> str:
    match block:
        case Heading(text):
            return f"<h2>{escape(text)}</h2>"
        case Headline(figures):
            tiles = (f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>" for label, value in figures.items())
            return f"<dl>{''.join(tiles)}</dl>"
        case Table():
            return _table(block)
        case Plot(title, _, caption):
            return f"<figure><h3>{escape(title)}</h3>{_svg(block)}<figcaption>{escape(caption)}</figcaption></figure>"
        case _:
            return f"<p>{escape(block)}</p>"


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        filled = enumerate([*cells, *[""] * (len(table.headings) - len(cells))])
        starts = f"<{tag}>", f'<{tag} class="text">'
        return "".join(f"{starts[column < table.text_columns]}{escape(cell)}</{tag}>" for column, cell in filled)

    title = f"<h3>{escape(table.title)}</h3>" if table.title else ""
    head = f"<thead><tr>{row(table.headings, 'th')}</tr></thead>"
    body = "".join(f"<tr>{row(cells, 'td')}</tr>\n" for cells in table.rows[:MAX_TABLE_ROWS])
    rest = len(table.rows) - MAX_TABLE_ROWS
    note = f"<p>{rest:,} more rows are not shown.</p>" if rest > 0 else ""
    return f'{title}<div class="table"><table>{head}<tbody>\n{body}</tbody></table></div>{note}'


def _svg(plot: Plot) -> str:
    figure, text = finished(plot.draw()), io.StringIO()
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    width, height = 72 * figure.get_size_inches()
    inside = text.getvalue().partition("<svg")[2].partition(">")[2]
    inside = re.sub(r"\n +", "\n", re.sub(r'<g id="\w+"', "<g", inside))  # Groups have the same ids in every figure.
    size = f'viewBox="0 0 {width:g} {height:g}" style="max-width: {1.5 * width:.0f}px"'
    return f'<svg role="img" aria-label="{escape(plot.title)}" {size}>{inside}'
