"""A report as text."""

import rich.table
from rich import box
from rich.console import Console

from jaxsim.report.document import Report, Table

_UNLIMITED_WIDTH = 10_000


def print_report(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    follows_table = False
    for block in [report.title, *report.blocks]:
        if isinstance(block, str) and block:
            console.print("\n" * follows_table + block, soft_wrap=True)
            follows_table = False
        elif isinstance(block, Table) and not block.page_only:
            console.print("\n" + block.title if block.title else "", style="bold", soft_wrap=True)
            roomy = _laid_out(block, padding=1)
            fits = console.measure(roomy, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
            console.print(roomy if fits <= console.width else _laid_out(block, padding=0))
            follows_table = True


def _laid_out(table: Table, padding: int) -> rich.table.Table:
    laid_out = rich.table.Table(
        box=box.SIMPLE_HEAD, padding=(0, padding), collapse_padding=True, pad_edge=False, show_edge=False
    )
    for index, heading in enumerate(table.headings):
        laid_out.add_column(heading, justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in table.rows:
        laid_out.add_row(*row)
    return laid_out
