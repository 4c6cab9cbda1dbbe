"""A report's folder: its JSON, and one HTML file that needs no other."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import NamedTuple

from jaxoffpac.logs.report.blocks import Listing, Paragraph, Section
from jaxoffpac.storage import folders

STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1f2937; background: #fff;
       max-width: 52rem; margin: 1rem auto 3rem; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; margin: 0 0 .6rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
header h2 { margin-top: 1rem; }
p { margin: .5rem 0; }
img { max-width: 100%; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem .3rem 0; min-width: 3em; }
th:first-child { min-width: 5.5em; }
td { white-space: pre-wrap; }
tr, .bar { border-bottom: 1px solid #e5e7eb; }
.bar { display: grid; grid-template-columns: 3fr 2fr; gap: 0 1.5rem; padding: .5rem 0; }
.bar svg { display: block; width: 100%; height: 1.3rem; }
.listing div { padding-left: 2ch; text-indent: -2ch; }
.verdict, .warnings { padding: .1rem .8rem; border-left: 5px solid #c2610c; background: #fff7ed; }
.warnings { margin-top: 1rem; }
.good { border-color: #15803d; background: #f0fdf4; }
.note { color: #4b5563; font-size: .9rem; }
@media (max-width: 36rem) { .bar { display: block; } table { font-size: .85rem; } }
"""


class Opening(NamedTuple):
    """What the first screen says."""

    title: str
    verdict: str
    is_good: bool
    figures: str
    next_step: str
    policy_in_words: str
    warnings: Sequence[str]
    premises: Sequence[tuple[str, str]]
    policy_title: str = "The policy"

    def html(self) -> str:
        warnings = "".join(f"<p><b>Warning:</b> {escape(text)}</p>" for text in self.warnings)
        words = self.policy_in_words
        policy = Section(self.policy_title, "", [(Listing if "\n" in words else Paragraph)(words)])
        parts = (
            f"<header><h1>{escape(self.title)}</h1>",
            f'<div class="verdict{" good" * self.is_good}">',
            f"<p><strong>{escape(self.verdict)}</strong></p>{Paragraph(self.figures).html()}</div>",
            *(f'<p class="note"><b>{escape(a)}:</b> {escape(b)}</p>' for a, b in self.premises),
            f"<p><b>What to do next:</b> {escape(self.next_step)}</p>",
            f'<div class="warnings">{warnings}</div>' * bool(warnings),
            policy.html() * bool(words),
            "</header>",
        )
        return "\n".join(parts)


@contextmanager
def report_folder(
    folder: Path,
    content: Mapping[str, object],
    opening: Opening,
    sections: Sequence[Section],
    overwrite: bool,
) -> Iterator[Path]:
    """A draft of the folder with both reports in it, to which the block may add files."""
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(opening.title)}</title><style>{STYLE}</style>",
        *(part.html() for part in (opening, *sections)),
        "</html>\n",
    ]
    details = {"settings": content["settings"]}
    with folders.output_folder(folder, "report", details, overwrite) as draft:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        (draft / "report.json").write_text(text + "\n", encoding="utf-8")
        (draft / "report.html").write_text("\n".join(page), encoding="utf-8")
        yield draft
