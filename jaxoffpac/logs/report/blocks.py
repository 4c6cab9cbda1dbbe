"""The parts of a report's page. They hold plain text, and escape it themselves."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxoffpac.logs.inference.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, GREY, ORANGE = "#1f6fb2", "#6b7280", "#c2610c"
LONGEST_TICK = 24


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


class Bar(NamedTuple):
    title: str
    figures: str
    detail: str
    interval: Interval | None
    colour: str = BLUE


class Bars(NamedTuple):
    """Intervals on one scale, with a line at 0. Their labels are HTML, so that they can wrap."""

    bars: Sequence[Bar]

    def html(self) -> str:
        ends = [0, *(end for bar in self.bars for end in bar.interval or ())]
        least, span = min(ends), max(ends) - min(ends) or 1

        def drawn(interval: Interval, colour: str) -> str:
            zero, at, low, high = (f"{3 + 94 * (x - least) / span:.2f}%" for x in (0, *interval))
            return (
                f'<svg aria-hidden="true"><line x1="{zero}" x2="{zero}" y2="100%" stroke="{GREY}" '
                f'stroke-dasharray="3"/><line x1="{low}" x2="{high}" y1="50%" y2="50%" '
                f'stroke="{colour}" stroke-width="3"/><circle cx="{at}" cy="50%" r="5" '
                f'fill="{colour}"/></svg>'
            )

        return "".join(
            f'<div class="bar"><div><b>{escape(title)}</b><div class="note">{escape(detail)}</div>'
            f"</div><div>{escape(figures)}{drawn(interval, colour) if interval else ''}</div></div>"
            for title, figures, detail, interval, colour in self.bars
        )


class Plot(NamedTuple):
    description: str
    draw: "Callable[[Axes], object]"
    height: float = 2.8
    """In inches."""

    def html(self) -> str:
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
        source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return f'<p><img alt="{escape(self.description)}" src="{source}"></p>'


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
        return Plot(self.description, self._draw).html()

    def _draw(self, axes: "Axes") -> None:
        estimates, lows, highs = zip(*self.intervals, strict=True)
        axes.fill_between(self.xs, lows, highs, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(self.xs, estimates, "o-", color=BLUE, markersize=3)
        axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
        if self.marked is not None:
            axes.axvline(self.marked, color=ORANGE)
        axes.set_xlabel(_printable(self.x_label), parse_math=False)
        axes.set_ylabel(_printable(self.y_label), parse_math=False)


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
