"""What people put around a table: a title above it, units under the header, totals below."""

import re
from collections.abc import Sequence

import numpy as np

from jaxoffpac.logs.reading.cells import RawColumn, Sheet

HEAD_ROWS = 60
NUMERAL = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
UNIT = re.compile(r"-?|\(\D*\)|\[\D*\]")
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """The place of the header among a table's first rows, none of which is blank."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    numeric = [any(NUMERAL.fullmatch(cell.strip()) for cell in row) for row in rows]
    typical = sorted(filled)[len(rows) * 3 // 4]

    def is_sparse(at: int) -> bool:
        return filled[at] < typical / 2 or filled[at] == 1 < typical

    def has_better_names_below(at: int) -> bool:
        """Names are words, and the rows under them have numbers."""
        below = next((later for later in range(at + 1, len(rows)) if not is_sparse(later)), None)
        if below is None or numeric[below] or not any(numeric[below:]):
            return False
        fits = len(rows[below]) == len(rows[below + 1]) != len(rows[at])
        return fits or filled[below] > filled[at] or rows[at][0].startswith("# ")

    titles = (is_sparse(at) or has_better_names_below(at) for at in range(len(rows)))
    return next((at for at, is_title in enumerate(titles) if not is_title), 0)


def trimmed(columns: list[RawColumn], header: str) -> Sheet:
    """The table without its margins. `header` says where the names were found: 'Line 3'."""
    names = [column.name.strip() for column in columns]
    advice = f" If {header.lower()} is not the header, add --skip-rows."
    if any(map(NUMERAL.fullmatch, names)):
        advice = f" {header} looks like data, not a header: add a row of column names above it."
    filled, kept = np.zeros(len(columns[0].cells), bool), []
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        in_column = ~column.cells.among(())
        if name or in_column.any():
            filled |= in_column
            kept.append(column._replace(name=name or f"column{place:0{len(str(len(names) - 1))}}"))
    if filled.sum() < 2:
        return Sheet(kept, advice=advice)
    first, last = np.flatnonzero(filled)[[0, -1]]
    has_units = first == 0 and len(kept) > 1 and all(map(UNIT.fullmatch, _row(kept, first)))
    has_totals = _is_total(kept, last)
    if (rows := np.arange(int(has_units), last + 1 - has_totals)).size < len(filled):
        kept = [column._replace(cells=column.cells.take(rows)) for column in kept]
    return Sheet(kept, ("The last row holds totals, and was left out.",) * has_totals, advice)


def _row(columns: list[RawColumn], row: int) -> list[str]:
    return [column.cells.take(np.array([row])).written()[0] for column in columns]


def _is_total(columns: list[RawColumn], row: int) -> bool:
    texts = _row(columns, row)
    if not TOTAL.fullmatch(next(filter(None, texts))):
        return False
    return any(
        np.isclose(np.nansum(values[:row]), values[row], rtol=1e-3)
        for column in columns
        for values in column.cells.readings()
    )
