"""A report's text stays text, on the terminal and on a page of bounded size."""

import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest

from jaxsim.report import charts
from jaxsim.report.document import Heading, Headline, Plot, Report, Table

AWKWARD = r"""<script>x</script> $\bad{$ & "模型" [b]"""


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


def every_chart(label=AWKWARD, count=20):
    values = np.random.default_rng(0).lognormal(size=(2, count))
    figure, axes = charts.panels(5, columns=2, width=14)
    charts.bars(axes[0], {label: 1.0, "other": -2.0})
    charts.stacked_bars(axes[1], {label: {label: 1.0}, "other": {"part": 2.0}})
    charts.parity(axes[2], {label: tuple(values)}, "ms")
    charts.front(axes[3], *values, np.arange(count) == 0, [label] * count)
    charts.heat_map(axes[4], np.eye(3), label)
    return figure


@pytest.fixture(scope="module")
def report():
    table = Table([AWKWARD, "n"], [[AWKWARD, "1"], ["short"]], AWKWARD)
    plot = Plot(AWKWARD, every_chart, AWKWARD)
    return Report(AWKWARD, [Heading(AWKWARD), AWKWARD, Headline({AWKWARD: AWKWARD}), table, plot])


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_and_the_page_needs_nothing_else(report):
    settings = dict(matplotlib.rcParams.copy())
    page = report.html()
    parsed = Parsed(page)
    assert "script" not in parsed.tags
    assert parsed.texts.count(AWKWARD) == 11 + 5  # In the markup, and in the charts.
    assert all(link.startswith(("#", "data:")) for link in parsed.links)
    assert not re.search("https?://|@import", page)
    assert dict(matplotlib.rcParams.copy()) == settings


def test_the_terminal_shows_text_and_tables_as_they_are_and_draws_nothing(report, capsys):
    Report(report.title, [*report.blocks[:-1], Plot("", lambda: 1 / 0), Table(["hidden"], [], page_only=True)]).print()
    printed = capsys.readouterr().out
    assert printed.count(AWKWARD) == 5
    assert "hidden" not in printed


def test_a_page_is_bounded_in_size_and_says_what_it_left_out():
    table = Table(["row"], [[str(row)] for row in range(50_000)])
    page = Report("Large", [table, Plot("Many", lambda: every_chart("label", 100_000))]).html()
    assert len(page) < 400_000
    assert "49,000 more rows" in page
