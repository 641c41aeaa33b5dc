"""The kinds of chart that plots are built from. Nothing here touches pyplot or matplotlib's settings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:  # It takes half a second to import, and only a page needs it.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED = "#2a6fbb", "#e8842c", "#2f9e77", "#c8475a"
COLORS = (
    BLUE,
    ORANGE,
    GREEN,
    RED,
    "#8465b8",
    "#52b2cf",
    "#c9a227",
    "#8c6450",
    "#d883b7",
    "#5d6b2f",
    "#a9c8ec",
    "#f5c08a",
    "#4a5563",
)
GREY = "#7b8794"
WIDTH_INCHES = 10.0

MOST_VECTOR_POINTS = 500  # More are drawn as one image, so that a page's size is bounded.
_LONGEST_LABEL = 48  # In characters.
_MOST_NAMED = 8  # Of the designs on a front.
_BAR_HEIGHT = 0.7  # Of a row's.


def panels(
    count: int = 1, columns: int | None = None, height: float = 3.0, width: float = WIDTH_INCHES, **shared: Any
) -> tuple["Figure", list["Axes"]]:
    """Make a figure of `count` panels, side by side unless there are fewer `columns`.

    Each panel is `height` inches high, and the figure `width` inches wide. `shared` takes `sharex` and `sharey`.
    """
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    columns = min(columns or count, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08))
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[:count]:
        axes.set_prop_cycle(color=COLORS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(which="both", color=GREY, labelsize=9)
        axes.grid(color="#e4e7eb", linewidth=0.6)
        axes.set_axisbelow(True)
    return figure, grid[:count]


def finished(figure: "Figure") -> "Figure":
    """Give `figure` plain numbers on its axes, and keep any `$` in a label from being taken for mathematics."""
    from matplotlib.text import Text

    for axes in figure.axes:
        axes.title.set_fontsize(10)
        for axis in axes.xaxis, axes.yaxis:
            axis.label.set_fontsize(9)
            _plain_ticks(axis)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def legend(axes: "Axes", **style: Any) -> None:
    """Add a legend, beside the panel unless `style` has a `loc`. `style` goes to matplotlib's `legend`."""
    beside: dict[str, Any] = {} if "loc" in style else {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    axes.legend(frameon=False, fontsize=9, title_fontsize=9, **beside, **style)


def shortened(label: object) -> str:
    """A label on one line, with the middle of a long one left out."""
    text = " ".join(str(label).split())
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def bars(axes: "Axes", values: Mapping[str, float], number_format: str = ",.2f", color: Any = BLUE) -> None:
    """Draw a bar for each name, from the top down, each with its value at its end."""
    drawn = axes.barh(range(len(values)), list(values.values()), height=_BAR_HEIGHT, color=color)
    axes.bar_label(drawn, [format(value, number_format) for value in values.values()], padding=3, fontsize=8)
    axes.margins(x=0.22)
    _name_rows(axes, list(values))


def stacked_bars(axes: "Axes", rows: Mapping[str, Mapping[str, float]], keep_empty: bool = False) -> None:
    """Draw a bar for each row, made of its parts. Parts that are 0 in every row are left out, unless `keep_empty`."""
    left = np.zeros(len(rows))
    for part in dict.fromkeys(part for row in rows.values() for part in row):
        sizes = np.array([row.get(part, 0.0) for row in rows.values()])
        if keep_empty or sizes.any():
            axes.barh(range(len(rows)), sizes, height=_BAR_HEIGHT, left=left, label=shortened(part))
        left += sizes
    axes.set_xlim(0, 1.03 * left.max() or 1)
    _name_rows(axes, list(rows))


def points(axes: "Axes", x: ArrayLike, y: ArrayLike, **style: Any) -> None:
    """Draw a scatter, as one image if it has many points. `style` goes to matplotlib's `plot`."""
    many = np.size(x) > MOST_VECTOR_POINTS
    style = {"marker": "o", "markersize": 3 if many else 5, "alpha": 0.5 if many else 0.8, **style}
    axes.plot(x, y, linestyle="", markeredgewidth=0, rasterized=many, **style)


def parity(axes: "Axes", groups: Mapping[str, tuple[ArrayLike, ArrayLike]], unit: str, band: float = 0.1) -> None:
    """Draw predictions against measurements on log axes, with a `band` of relative error about the diagonal.

    Each group is (measured, predicted), and its values must be positive.
    """
    for label, (measured, predicted) in groups.items():
        points(axes, measured, predicted, label=shortened(label))
    values = np.concatenate([np.zeros(0), *(np.ravel(side) for pair in groups.values() for side in pair)]).astype(float)
    values = values[np.isfinite(values) & (values > 0)]
    ends = np.array([values.min() / 1.3, values.max() * 1.3] if len(values) else [1.0, 10.0])
    axes.fill_between(ends, ends * (1 - band), ends * (1 + band), color=GREY, alpha=0.2, lw=0, label=f"±{band:.0%}")
    axes.plot(ends, ends, color=GREY, linewidth=0.8, zorder=1)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel=f"measured, {unit}", ylabel=f"predicted, {unit}")
    legend(axes, loc="upper left")


def front(axes: "Axes", x: ArrayLike, y: ArrayLike, on_front: ArrayLike, labels: Sequence[str] = ()) -> None:
    """Draw designs, and join those that are on the Pareto front.

    `labels` has one for each design, and names a few of the front's in the legend.
    """
    x, y, on_front = np.asarray(x, float), np.asarray(y, float), np.asarray(on_front, bool)
    if not on_front.all():
        points(axes, x[~on_front], y[~on_front], color="#b4bcc4", label="other designs")
    order = np.flatnonzero(on_front)[np.argsort(x[on_front])]
    axes.plot(x[order], y[order], "o-", color=BLUE, markersize=5, linewidth=1.2, label="Pareto front")
    if len(labels) and len(order):
        named = order[np.unique(np.linspace(0, len(order) - 1, _MOST_NAMED).round().astype(int))]
        for design, color in zip(named, COLORS[1:], strict=False):
            axes.plot(x[design], y[design], "o", color=color, markersize=7, label=shortened(labels[design]))
    legend(axes)


def heat_map(axes: "Axes", values: np.ndarray, unit: str, **style: Any) -> None:
    """Draw a matrix with a colour bar, and NaN left white. `style` goes to matplotlib's `imshow`."""
    image = axes.imshow(values, interpolation="none", **style)
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.85).ax.tick_params(labelsize=9)
    axes.grid(False)


def _name_rows(axes: "Axes", names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [shortened(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def _plain_ticks(axis: Any) -> None:
    """Label an axis with plain numbers in place of powers of ten, and a short log axis with more than its decades."""
    from matplotlib import ticker

    if not isinstance(axis.get_major_formatter(), ticker.ScalarFormatter | ticker.LogFormatter):
        return
    if axis.get_scale() == "log" and axis.get_transform().base == 10:
        low, high = sorted(axis.get_view_interval())
        if high < 200 * low:
            steps = (1, 3) if high > 30 * low else (1, 2, 5)
            axis.set_major_locator(ticker.LogLocator(subs=steps) if high > 6 * low else ticker.MaxNLocator(5))
        axis.set_minor_locator(ticker.NullLocator())
    # A linear axis keeps to one suffix.
    least = 0 if axis.get_scale() == "log" else max(abs(axis.get_view_interval()))
    if axis.axis_name == "x" and least >= 1e4 and isinstance(axis.get_major_locator(), ticker.AutoLocator):
        axis.get_major_locator().set_params(nbins=4)  # matplotlib leaves room for short labels only.
    axis.set_major_formatter(lambda value, _: _number(float(value), float(max(abs(value), least))))


def _number(value: float, largest: float) -> str:
    """A tick's label, with the suffix that suits the `largest` on its axis."""
    for size, suffix in (1e12, "T"), (1e9, "G"), (1e6, "M"):
        if value and largest >= size:
            return f"{value / size:,.6g}{suffix}"
    return f"{round(value, 12):z,.7g}"
