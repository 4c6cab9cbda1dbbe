"""Spreadsheets."""

import datetime
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from jaxoffpac.errors import InputError
from jaxoffpac.logs.reading import frames, margins
from jaxoffpac.logs.reading.cells import RawColumn, Sheet, as_text

Cell = float | str | datetime.date | datetime.time | datetime.timedelta | None
ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class Worksheet(NamedTuple):
    cells: CalamineSheet
    spans: list[tuple[int, int, int]]
    """The first row, last row and column of each merged cell."""


def read(path: Path, skip_rows: int, wanted: str | None) -> Sheet:
    """The sheet that is `wanted`, or else the visible one with the most cells."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if wanted is not None and wanted not in book.sheet_names:
                found = ", ".join(book.sheet_names)
                raise InputError(f"There is no sheet '{wanted}' in {path}, which has: {found}.")
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            pages = [_page(book, name, path) for name in ([wanted] if wanted else visible)]
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}.") from error
    pages = [page for page in pages if page.cells.height > 1]
    pages.sort(key=lambda page: -page.cells.height * page.cells.width)
    if not pages:
        return Sheet([])
    sheet = _table(pages[0], skip_rows, None)
    if len(pages) == 1:
        return sheet
    names = [column.name for column in sheet.columns]
    for page in pages[1:]:
        if names == [column.name for column in _table(page, skip_rows, margins.HEAD_ROWS).columns]:
            raise InputError(
                f"Sheets '{pages[0].cells.name}' and '{page.cells.name}' of {path} have the same "
                "columns. Choose one with --sheet, or join them."
            )
    note = f"Sheet '{pages[0].cells.name}' was read, as the largest. --sheet changes that."
    return sheet._replace(notes=(note, *sheet.notes), advice=f" {note}")


def _page(book: CalamineWorkbook, name: str, path: Path) -> Worksheet:
    try:
        cells = book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return Worksheet(
            book.get_sheet_by_name(name, load_merged_cells=False), [*_ods_spans(path, name)]
        )
    return Worksheet(
        cells, [(top, bottom, left) for (top, left), (bottom, _) in cells.merged_cell_ranges]
    )


def _ods_spans(path: Path, name: str) -> Iterator[tuple[int, int, int]]:
    """The merged cells of an OpenDocument sheet, which calamine does not report."""

    def number(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{ODF_TABLE}number-{attribute}", 1))

    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    if b"number-rows-spanned" not in content:
        return
    tables, top = ElementTree.fromstring(content).iter(f"{ODF_TABLE}table"), 0
    table = next(table for table in tables if table.get(f"{ODF_TABLE}name") == name)
    for row in table.iter(f"{ODF_TABLE}table-row"):
        left = 0
        for cell in row:
            if (height := number(cell, "rows-spanned")) > 1:
                yield top, top + height - 1, left
            left += number(cell, "columns-repeated")
        top += number(row, "rows-repeated")


def _table(page: Worksheet, skip_rows: int, limit: int | None) -> Sheet:
    rows = [[*map(_value, row)] for row in page.cells.to_python(skip_empty_area=False, nrows=limit)]
    for top, bottom, left in page.spans:
        # A label that spans rows belongs to each. A number that does may be their sum.
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and isinstance(label := rows[top][left], str):
                row[left] = label
    filled = (at for at in range(skip_rows, len(rows)) if any(c is not None for c in rows[at]))
    head = [at for at, _ in zip(filled, range(margins.HEAD_ROWS), strict=False)]
    if not head:
        return Sheet([])
    header = head[margins.find_header([[*map(as_text, rows[at])] for at in head])]
    columns = [
        RawColumn(as_text(name), frames.from_objects(pd.Series(cells, dtype=object)))
        for name, *cells in zip(*rows[header:], strict=True)
    ]
    return margins.trimmed(columns, f"Row {header + 1}")


def _value(cell: Cell) -> Cell:
    """A workbook stores 3 as 3.0, a gap as empty text, and midnight as a bare date."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ")
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return None if cell == "" else cell
