"""CSV and its relatives, plain or compressed."""

import _csv
import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import pyarrow as pa
from pyarrow import csv as arrow_csv

from jaxoffpac.errors import InputError
from jaxoffpac.logs.reading import limits, margins
from jaxoffpac.logs.reading.cells import TEXT, RawColumn, Sheet, Written

SEPARATORS = ",;\t|"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
REMARKS = ("# ", "```")
STRETCH = 2**22
"""How many characters are read at once."""
LONGEST_CELL = 2**24
ENCODING_HINT = (
    "Name its encoding with --encoding: Excel's plain CSV is usually cp1252, and its Unicode "
    "text utf-16."
)


class Record(NamedTuple):
    cells: list[str]
    start: int
    """The number of lines before it."""
    end: int


def read(path: Path, encoding: str, skip_rows: int, separator: str | None) -> Sheet:
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with (
            path.open("rb") as file,
            _long_cells(),
            io.TextIOWrapper(pa.input_stream(file, compression), encoding, newline="") as stream,
        ):
            return _read(stream, path, skip_rows, separator)
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text. {ENCODING_HINT}") from error


def _read(stream: TextIO, path: Path, skip_rows: int, separator: str | None) -> Sheet:
    collections.deque(itertools.islice(stream, skip_rows), 0)
    head: list[str] = []
    for line in stream:
        head.append(line if head else line.removeprefix("\ufeff"))
        if len(head) >= margins.HEAD_ROWS and line.strip():
            break
    try:
        separator = _separator(head, separator)
        records = _filled(head, separator)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as a table: {error}.") from error
    if not records:
        return Sheet([])
    header, *below = records[margins.find_header([record.cells for record in records]) :]
    names = _names(header, below, head, separator)
    body = _Body(path, stream, separator, names, skip_rows + header.end)
    columns = map(RawColumn, names, body.read("".join(head[header.end :])))
    sheet = margins.trimmed(list(columns), f"Line {skip_rows + header.start + 1}")
    if "\0" in head[0]:
        return sheet._replace(advice=f" {ENCODING_HINT}")
    if len(names) == 1:
        return sheet._replace(advice=" Name what separates its cells with --separator.")
    return sheet._replace(semicolons=separator == ";")


class _Body:
    """The lines below the header."""

    def __init__(
        self, path: Path, stream: TextIO, separator: str, names: list[str], lines_read: int
    ) -> None:
        self.path, self.stream, self.separator = path, stream, separator
        self.width, self.lines_read = len(names), lines_read
        self.named = max(place + 1 for place, name in enumerate(names) if name.strip())

    def read(self, begun: str) -> list[Written]:
        parts: list[list[Written]] = [[] for _ in range(self.width)]
        # A stretch has many rows however wide they are, or the cost per column would dominate.
        stretch, rows = min(max(STRETCH, self.width * 2**13), 2**28), 0
        while text := begun + self.stream.read(stretch) + self.stream.readline():
            arrays = self._plain(text) or self._careful(list(io.StringIO(text, newline="")))
            limits.check_rows(rows := rows + len(arrays[0]), str(self.path))
            for part, array in zip(parts, arrays, strict=True):
                part.append(Written.of(array))
            begun = ""
        return [Written.joined(parts.pop()) for _ in range(self.width)][::-1]

    def _plain(self, text: str) -> list[pa.Array] | None:
        """What `_careful` would give, several times as fast, for regular lines without quotes."""
        if '"' in text or self.separator == " " or not self.separator.isascii():
            return None
        names, data = [str(place) for place in range(self.width)], text.encode()
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
                arrow_csv.ParseOptions(delimiter=self.separator),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
            )
        except pa.ArrowInvalid:
            return None
        self.lines_read += text.count("\n")
        if "\r" in text:
            self.lines_read += text.count("\r") - text.count("\r\n")
        return [column.combine_chunks() for column in table.columns]

    def _careful(self, lines: list[str]) -> list[pa.Array]:
        """A quoted cell may go on past `lines`."""
        cells: list[str] = []
        reader = _reader(itertools.chain(lines, self.stream), self.separator, strict=True)
        while (start := reader.line_num) < len(lines):
            try:
                row = next(reader)
            except csv.Error as error:
                cause = "A quote that opens a cell must also close it, and one inside is doubled."
                raise self._misfit(lines, start, cause) from error
            if len(row) == self.width:
                cells += row
            elif self.named <= len(row) < self.width:
                cells += row + [""] * (self.width - len(row))
            elif "".join(row).strip() and not lines[start].startswith(REMARKS):
                cause = (
                    f"It has {len(row)} cells, but every line needs as many cells as the header: "
                    f"{self.width}. Quote any cell that holds {self.separator!r}. If that is not "
                    "the separator, add --separator; if a title was taken for the header, "
                    "--skip-rows."
                )
                raise self._misfit(lines, start, cause)
        self.lines_read += reader.line_num
        return [pa.array(cells[place :: self.width], TEXT) for place in range(self.width)]

    def _misfit(self, lines: list[str], place: int, cause: str) -> InputError:
        return InputError(
            f"Cannot read {self.path}. Line {self.lines_read + place + 1} does not fit: "
            f"{lines[place].strip()[:60]!r}. {cause}"
        )


def _separator(head: list[str], stated: str | None) -> str:
    """The one that gives the most lines the same number of cells."""
    first = next((line for line in head if line.strip()), "")
    # A stated one yields in a file that plainly has another, such as a policy beside the log.
    if stated and (stated in "".join(head) or not any(mark in first for mark in SEPARATORS)):
        return stated

    def regularity(separator: str) -> tuple[int, int]:
        widths = collections.Counter(len(record.cells) for record in _filled(head, separator))
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))

    best, lines = max(SEPARATORS, key=regularity), sum(bool(line.strip()) for line in head)
    spaced = regularity(" ")[0] > max(lines / 2 - 1, 0) and " " in first.strip()
    return " " if spaced and regularity(best)[0] < lines / 2 else best


def _names(header: Record, below: list[Record], head: list[str], separator: str) -> list[str]:
    """The header's cells, and an empty name where every row has one cell more."""
    rows = [record for record in below if not head[record.start].startswith(REMARKS)]
    if {len(row.cells) for row in rows} != {len(header.cells) + 1}:
        return header.cells
    if not any(row.cells[-1].strip() for row in rows):
        return [*header.cells, ""]
    # R puts a unique name before each row. Unless it is quoted, a decimal comma may be the cause.
    quoted = separator != "," or all(head[row.start].startswith('"') for row in rows)
    is_from_r = quoted and len({row.cells[0] for row in rows}) == len(rows)
    return [""] * is_from_r + header.cells


def _filled(lines: list[str], separator: str) -> list[Record]:
    """The records that are not blank. NumPy writes its header as a remark."""
    if separator == " ":
        lines = [line.removeprefix("#") for line in lines]
    reader, records, start = _reader(lines, separator, strict=False), [], 0
    for cells in reader:
        if "".join(cells).strip():
            records.append(Record(cells, start, reader.line_num))
        start = reader.line_num
    return records


def _reader(lines: Iterable[str], separator: str, strict: bool) -> "_csv.Reader":
    if separator == " ":
        lines = (line.strip(" \r\n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
