"""The parts of a report's page. They hold plain text, and escape it themselves."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxoffpac.logs.verdict.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, GREY, ORANGE = "#1f6fb2", "#6b7280", "#c2610c"


class Block(Protocol):
    def html(self) -> str: ...


class Section(NamedTuple):
    """One finding, as the page, the terminal and `report.json` show it."""

    title: str
    summary: str
    """The first paragraph, which the terminal shows too."""
    blocks: Sequence[Block] = ()
    entries: Mapping[str, object] = {}
    """What it adds to `report.json`."""

    def html(self) -> str:
        blocks = (Paragraph(self.summary), *self.blocks) if self.summary else self.blocks
        return "\n".join([f"<h2>{escape(self.title)}</h2>", *(block.html() for block in blocks)])


class Paragraph(NamedTuple):
    text: str
    minor: bool = False

    def html(self) -> str:
        opening = '<p class="note">' if self.minor else "<p>"
        return f"{opening}{escape(self.text)}</p>"


class Listing(NamedTuple):
    """Text that keeps its lines and their indents."""

    text: str

    def html(self) -> str:
        lines = ((len(line) - len(line.lstrip(" ")), line) for line in self.text.splitlines())
        # A line that wraps on a narrow screen stays under its own indent.
        each = (f'<div style="margin-left:{n}ch">{escape(line[n:])}</div>' for n, line in lines)
        return f'<div class="listing">{"".join(each)}</div>'


class Grid(NamedTuple):
    """A table whose first column heads the rows."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()

    def html(self) -> str:
        lines = ["".join(f"<th>{escape(text)}</th>" for text in self.header)] * bool(self.header)
        for first, *others in self.rows:
            cells = "".join(f"<td>{escape(text)}</td>" for text in others)
            lines.append(f"<th>{escape(first)}</th>{cells}")
        return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


class Curve(NamedTuple):
    """A plot of estimates with their intervals, along some number."""

    description: str
    x_label: str
    y_label: str
    xs: Sequence[float]
    intervals: Sequence[Interval]
    marked: float | None = None
    """Where to draw a vertical line."""

    def html(self) -> str:
        axes, (estimates, lows, highs) = new_axes(), zip(*self.intervals, strict=True)
        axes.fill_between(self.xs, lows, highs, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(self.xs, estimates, "o-", color=BLUE, markersize=3)
        axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
        if self.marked is not None:
            axes.axvline(self.marked, color=ORANGE)
        axes.set_xlabel(_printable(self.x_label), parse_math=False)
        axes.set_ylabel(_printable(self.y_label), parse_math=False)
        return image(axes, self.description)


def new_axes() -> "Axes":
    """On a figure that is narrow enough to be read on a phone."""
    from matplotlib.figure import Figure

    axes = Figure((4.8, 2.8), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def image(axes: "Axes", description: str) -> str:
    import matplotlib as mpl

    buffer, figure = io.BytesIO(), axes.figure.figure
    # The browser draws the text, and has the letters that Matplotlib's font lacks.
    with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<p><img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}"></p>'


def _printable(text: str) -> str:
    """A control character would spoil the whole image."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
