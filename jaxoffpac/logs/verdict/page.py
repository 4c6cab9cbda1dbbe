"""A report as one HTML file that needs no other. Users' text is escaped and stays out of plots."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from jaxoffpac.logs.summary import describe
from jaxoffpac.logs.verdict.changes import Change
from jaxoffpac.logs.verdict.sections import Listing, Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, GREY, ORANGE = "#1f6fb2", "#6b7280", "#c2610c"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
img { max-width: 100%; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0;
         border-bottom: 1px solid #e5e7eb; }
.verdict { padding: .2rem 1rem; border-left: 5px solid #c2610c; background: #fff7ed; }
.verdict.good { border-color: #15803d; background: #f0fdf4; }
.note { color: #4b5563; font-size: .9rem; }
"""
ASSUMPTIONS = (
    "The estimates hold if the named columns carry all that matters for what happens next, if "
    "nothing outside them swayed both the logged actions and their outcomes, and if the log "
    "covers what the policy does. No log can show that such a cause is absent."
)


def page(
    report: dict[str, Any],
    estimates: Sequence[Sequence[str]],
    checks: Sequence[Sequence[str]],
    sections: Sequence[Section],
) -> str:
    """The page for the content of `report.json`, with its figures already as text."""
    title = f"{'Improved' if report['settings']['command'] == 'improve' else 'Evaluated'} policy"
    warnings = "".join(f"<p>{escape(text)}</p>" for text in report["warnings"] + report["caveats"])
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
        f'<div class="verdict{" good" * report["gain_established"]}">',
        f"<p><strong>{escape(report['verdict'])}</strong></p>{warnings}</div>",
        Listing(report["policy_in_words"]).html(),
        "<h2>Expected return</h2>",
        _table(estimates, ("", "Estimate", "95% interval")),
        _intervals_plot(report) if report["value"] else "",
        f'<p class="note">{ASSUMPTIONS}</p>',
        *(section.html() for section in sections),
        "<h2>Where the policy differs most from the log</h2>",
        _changes(report["changes"]),
    ]
    if checks:
        parts += ["<h2>Diagnostics</h2>", _table(checks)]
    if support := report["diagnostics"].get("support"):
        parts.append(_support_plot(support))
    settings = ", ".join(f"{name} = {value}" for name, value in report["settings"].items())
    lines = [*describe(report["log"]), ("Settings", settings)]
    return "\n".join([*parts, "<h2>How the log was read</h2>", _table(lines), "</html>\n"])


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    lines = ["".join(f"<th>{escape(text)}</th>" for text in header)] if header else []
    for first, *others in rows:
        lines.append(f"<th>{escape(first)}</th>" + "".join(f"<td>{escape(t)}</td>" for t in others))
    return f'<div class="scroll"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _changes(changes: list[Change]) -> str:
    if not changes:
        return "<p>Nowhere: it acts as the log does.</p>"
    shift = "{action}: {logged:.0%}\xa0→\xa0{policy:.0%}".format_map
    rows = (
        (c["state"], f"{c['visit_share']:.1%}", f"{c['rows']:,}", *map(shift, (c["up"], c["down"])))
        for c in changes
    )
    return _table(rows, ("Where", "Share of visits", "Logged rows", "More often", "Less often"))


def _intervals_plot(report: dict[str, dict[str, float]]) -> str:
    figure, (returns, gain) = _figure(columns=2, height=1.7)
    for axes, name, place, colour in (
        (returns, "value", 1, BLUE),
        (returns, "logged", 0, GREY),
        (gain, "gain", 0, ORANGE),
    ):
        axes.plot([report[name]["low"], report[name]["high"]], [place] * 2, color=colour, lw=2.5)
        axes.plot(report[name]["estimate"], place, "o", color=colour, markersize=8)
        axes.locator_params(axis="x", nbins=4)
    returns.set_yticks([1, 0], ["Value", "Logged"])
    returns.set(xlabel="Expected return", ylim=(-0.6, 1.6))
    gain.axvline(0, color=GREY, linestyle="--", linewidth=1)
    gain.set(xlabel="Gain", yticks=[])
    gain.spines["left"].set_visible(False)
    return _image(figure, "The policy's return, the logged return and the gain, with intervals")


def _support_plot(support: dict[str, list[float]]) -> str:
    figure, (axes,) = _figure(columns=1, height=2.4)
    places = range(len(support["rows"]))
    for name, offset, colour in (("logged", -0.2, GREY), ("policy", 0.2, BLUE)):
        shares = [100 * share for share in support[name]]
        axes.bar([p + offset for p in places], shares, 0.4, color=colour, label=name.title())
    axes.set_xticks(places, [*map(str, support["rows"])])
    axes.set(xlabel="Rows that show the same action in the same state", ylabel="% of decisions")
    axes.legend(frameon=False)
    return _image(figure, "How many rows stand behind the policy's decisions and the log's")


def _figure(columns: int, height: float) -> "tuple[Figure, list[Axes]]":
    from matplotlib.figure import Figure

    figure = Figure((9.5, height), layout="constrained")
    figure.subplots(1, columns)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _image(figure: "Figure", description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<p><img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}"></p>'
