"""The parts of a report's page, as plain text and numbers. `templates/` lays them out."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxoffpac.logs.inference.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, GREY, ORANGE = "#1f6fb2", "#6b7280", "#c2610c"
LONGEST_TICK = 24


class Paragraph(NamedTuple):
    text: str
    minor: bool = False


class Grid(NamedTuple):
    """A table whose first column heads the rows."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()


class Bar(NamedTuple):
    title: str
    figures: str
    detail: str
    interval: Interval | None
    colour: str = BLUE


class Bars(NamedTuple):
    """Intervals on one scale, with a line at 0. Their labels are HTML, so that they can wrap."""

    bars: Sequence[Bar]

    def position(self, value: float) -> str:
        ends = [0, *(end for bar in self.bars for end in bar.interval or ())]
        return f"{3 + 94 * (value - min(ends)) / (max(ends) - min(ends) or 1):.2f}%"


class Plot(NamedTuple):
    description: str
    draw: "Callable[[Axes], object]"
    height: float = 2.8
    """In inches."""

    def source(self) -> str:
        """The image as a data URL."""
        import matplotlib as mpl
        from matplotlib.figure import Figure

        # Narrow enough to be read on a phone.
        figure, buffer = Figure((4.8, self.height), layout="constrained"), io.BytesIO()
        self.draw(axes := figure.subplots())
        axes.spines[["top", "right"]].set_visible(False)
        # The browser draws the text, and has the letters that Matplotlib's font lacks.
        with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


Block = Paragraph | Grid | Bars | Plot


class Section(NamedTuple):
    """One finding, as the page, the terminal and `report.json` show it."""

    title: str
    summary: str
    """The first paragraph, which the terminal shows too."""
    blocks: Sequence[Block] = ()
    entries: Mapping[str, object] = {}
    """What it adds to `report.json`."""


def curve(
    description: str,
    x_label: str,
    y_label: str,
    xs: Sequence[float],
    intervals: Sequence[Interval],
    marked: float,
) -> Plot:
    """Estimates with their intervals along some number, with a vertical line at `marked`."""

    def draw(axes: "Axes") -> None:
        estimates, lows, highs = zip(*intervals, strict=True)
        axes.fill_between(xs, lows, highs, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(xs, estimates, "o-", color=BLUE, markersize=3)
        axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
        axes.axvline(marked, color=ORANGE)
        axes.set_xlabel(_printable(x_label), parse_math=False)
        axes.set_ylabel(_printable(y_label), parse_math=False)

    return Plot(description, draw)


def draw_intervals(axes: "Axes", rows: Sequence[tuple[str, Interval, str]]) -> None:
    """From the top down, each with its name and in its colour."""
    for place, (_, (estimate, low, high), colour) in enumerate(rows):
        axes.plot([low, high], [place] * 2, color=colour, linewidth=2.5)
        axes.plot(estimate, place, "o", color=colour, markersize=7)
    names = [name if len(name) <= LONGEST_TICK else f"…{name[-LONGEST_TICK:]}" for name, *_ in rows]
    axes.set_yticks(range(len(rows)), [*map(_printable, names)], parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=5)


def _printable(text: str) -> str:
    """A control character would spoil the whole image."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
