"""A file or a data frame, whose columns are read with errors that name the row."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import Storage
from jaxoffpac.logs.predict import GAP_WORDS, MISSING_WORDS, Label, folded, from_cell
from jaxoffpac.logs.reading import limits
from jaxoffpac.logs.reading.layout import Form, Tabular

if TYPE_CHECKING:  # These load Arrow and pandas, which importing the package must not.
    import pandas as pd

    from jaxoffpac.logs.reading.cells import Cells, RawColumn
    from jaxoffpac.logs.reading.dates import Moments

LARGEST_NUMBER = float(np.finfo(np.float32).max)
SAMPLE_ROWS = 1_000


class Table:
    """Every cell is kept as its source had it, until a column is asked for in some role."""

    def __init__(
        self, source: Tabular, encoding: str = "utf-8", decimal_comma: bool = False, **form: Any
    ) -> None:
        """`form` takes the other fields of `Form`."""
        from jaxoffpac.logs.reading import sources

        self._form = Form(encoding=encoding, decimal_comma=decimal_comma, **form)
        self.name, self._sheet = sources.read(source, self._form)
        self.columns = [from_cell(column.name.strip()) for column in self._sheet.columns]
        self.notes = list(self._sheet.notes)
        self.rows = len(self._sheet.columns[0].cells) if self.columns else 0
        self._check_rows()
        self._chosen: np.ndarray | None = None
        self._read_as_numbers: set[int | None] = set()
        self._exact, self._folded = collections.defaultdict(list), collections.defaultdict(list)
        for place, name in enumerate(self.columns):
            self._exact[name].append(place)
            # NumPy writes its header as a remark.
            self._folded[folded(name if place else name.removeprefix("#"))].append(place)

    @classmethod
    def of(cls, source: "Tabular | Table") -> "Table":
        return source if isinstance(source, Table) else cls(source)

    def __contains__(self, column: str) -> bool:
        return bool(self._places(column))

    def place(self, column: str) -> int | None:
        """Where a column is. Failing an exact match, `Next State` passes for `next_state`."""
        return next(iter(self._places(column)), None)

    def header(self, column: str) -> str:
        return self._column(column).name

    def storage(self, column: str) -> Storage:
        from jaxoffpac.logs.reading import column_types

        return column_types.storage(self._cells(column), self._column(column).stored is not None)

    def require(self, columns: Sequence[str], hint: str = "") -> None:
        """Refuse a table that lacks one of `columns`."""
        if missing := [name for name in columns if name not in self]:
            found = repr(", ".join(self.columns[:30])[:400])[1:-1]
            raise InputError(
                f"There is no column '{missing[0]}' in {self.name}, which has: {found}."
                f"{hint}{self._sheet.advice}"
            )

    def unused(self, used: Sequence[str]) -> list[str]:
        """The source's other columns. A column of vectors is used if its entries are."""
        places = {self.place(name) for name in used}
        vectors = {self._column(name).vector for name in used}
        return [
            self.columns[place]
            for place, column in enumerate(self._sheet.columns)
            if place not in places and column.name not in vectors and not column.vector
        ]

    def entries(self, column: str) -> tuple[str, ...]:
        """The columns into which a column of vectors was spread."""
        name = self._column(column).name if f"{column}_0" in self and column in self else None
        return tuple(c.name for c in self._sheet.columns if c.vector == name) if name else ()

    @property
    def positions(self) -> np.ndarray:
        """Each row's place in the source, from 0."""
        return np.arange(self.rows, dtype=np.int32) if self._chosen is None else self._chosen

    def take(self, rows: np.ndarray) -> Self:
        """A view of some rows. Its messages still give their places in the source."""
        chosen = self.positions[rows]
        if np.array_equal(chosen, self.positions):
            return self
        view = copy.copy(self)
        view._chosen, view.rows = chosen, len(chosen)
        view._check_rows()
        return view

    def filled(self) -> Self:
        """The rows that have anything in them."""
        blank = np.ones(self.rows, bool)
        for column in self._sheet.columns:
            if not (blank := blank & self._rows_of(column.cells).among(())).any():
                return self
        return self.take(~blank)

    def where(self, column: str, row: int) -> str:
        """A cell and its content, for messages. They count rows from 1, below the header."""
        text = self.cell(column, row)
        found = "is empty" if text is None else f"holds '{text[:60]}'"
        return f"Column '{column}', row {self.positions[row] + 1} of {self.name} {found}"

    def fault(self, column: str, row: int, complaint: str) -> InputError:
        return InputError(self.where(column, row) + complaint)

    def cell(self, column: str, row: int) -> str | None:
        return self._column(column).cells.take(self.positions[[row]]).written()[0] or None

    def among(self, column: str, words: tuple[str, ...] = ()) -> np.ndarray:
        """The rows whose cell is empty, or one of `words` in any case."""
        return self._cells(column).among(words)

    def gaps(self, column: str) -> np.ndarray:
        """The rows whose cell is empty, or a word such as NA."""
        return self.among(column, GAP_WORDS)

    def groups(
        self,
        columns: Sequence[str],
        limit: int = limits.MAX_ROWS,
        hint: str = "",
        empty_is_label: bool = False,
    ) -> np.ndarray:
        """Number the distinct rows of `columns` as they first appear; -1 where a cell is empty."""
        import pandas as pd

        known = np.ones(self.rows, bool)
        for column in () if empty_is_label else columns:
            known &= ~self.among(column)
        found = np.zeros(known.sum(), np.int64)
        for place, column in enumerate(columns):
            cells = self._cells(column).written().distinct()
            found, distinct = pd.factorize(found * len(cells.texts) + cells.codes[known])
            if len(distinct) > limit:
                names = ", ".join(columns[: place + 1])
                raise InputError(
                    f"There are {len(distinct):,} distinct values of '{names}' in {self.name}, "
                    f"past the limit of {limit:,}.{hint}"
                )
        codes = np.full(self.rows, -1, np.int32)
        codes[known] = found
        return codes

    def labels(
        self,
        columns: Sequence[str],
        limit: int = limits.MAX_ROWS,
        hint: str = "",
        empty_is_label: bool = False,
    ) -> tuple[np.ndarray, list[Label]]:
        """`groups`, and the texts of each."""
        codes = self.groups(columns, limit, hint, empty_is_label)
        firsts = self.positions[np.diff(np.maximum.accumulate(codes), prepend=np.int32(-1)) > 0]
        parts = (self._column(name).cells.take(firsts).written() for name in columns)
        texts = [cells.texts.take(cells.codes).to_pylist() for cells in parts]
        return codes, list(zip(*texts, strict=True)) if columns else [()]

    def check_filled(self, columns: Sequence[str], codes: np.ndarray) -> None:
        """Refuse the first empty cell behind the codes from `groups`."""
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            raise self.fault(next(c for c in columns if self.cell(c, row) is None), row, ".")

    def is_categorical(self, column: str) -> bool:
        """Whether the source's own type says so."""
        return self._column(column).categorical

    def is_integer(self, column: str) -> bool:
        """Whether the cells are written or stored as integers or booleans: 1, but not 1.0."""
        cells = self._cells(column)
        if cells.exact() is not None:
            return True
        return bool(cells.take(np.arange(1)).written().among(("true", "false", "yes", "no"))[0])

    def rough_numbers(self, column: str) -> np.ndarray:
        """Under either decimal mark, and NaN for any other cell: enough to tell a column's kind."""
        return self._cells(column).readings().either()

    def numbers(
        self, column: str, fill: float | None = None, hint: str = "", if_blank: str = ""
    ) -> np.ndarray:
        """A column of finite numbers. `fill` replaces empty cells, and words such as NA."""
        readings = self._cells(column).readings()
        if (values := readings.settled(*self._marks())) is None:
            row = int(readings.differ().argmax())
            raise self.fault(
                column,
                row,
                f", which is {readings.point[row]:.15g} with --decimal-point and "
                f"{readings.comma[row]:.15g} with --decimal-comma. Add the one that is meant.",
            )
        self._read_as_numbers.add(self.place(column))
        if not (wrong := ~(np.abs(values) <= LARGEST_NUMBER)).any():
            return values
        gaps = self.gaps(column)
        if fill is not None:
            values, wrong = np.where(gaps, fill, values), wrong & ~gaps
        if wrong.any():
            row = int(wrong.argmax())
            if np.isnan(values[row]) and not np.isnan(readings.either()[row]):
                hint = " The other rows have another decimal mark: write them all alike."
            others = f" ({wrong.sum():,} rows have none)" if wrong.sum() > 1 else ""
            complaint = f"; expected a finite number{others}.{hint}{if_blank * bool(gaps[row])}"
            raise self.fault(column, row, complaint)
        return values

    def flags(self, column: str) -> np.ndarray:
        """A column of true and false, yes and no, or 1 and 0. An empty cell is false."""
        cells = self._cells(column)
        values, false = cells.readings().point, cells.among(("f", "n", *MISSING_WORDS))
        true = (values == 1) | (cells.among(("t", "y")) & ~false)
        if (wrong := ~(true | false | (values == 0))).any():
            raise self.fault(column, int(wrong.argmax()), "; expected true, false, 1 or 0.")
        return true

    def times(self, column: str) -> "Moments":
        """A column of numbers or dates."""
        from jaxoffpac.logs.reading import dates

        cells = self._cells(column)
        if (empty := cells.among(())).any():
            raise self.fault(column, int(empty.argmax()), "; expected a number or a date.")
        if (exact := cells.exact()) is not None:
            return exact
        if not np.isnan(cells.take(np.arange(1)).readings().either()[0]):
            return dates.Moments(self.numbers(column))
        written = cells.written()
        moments, unread, complaint = dates.read(written.texts.to_pandas())
        if (wrong := unread[written.codes]).any():
            raise self.fault(column, int(wrong.argmax()), complaint)
        return moments._replace(ticks=moments.ticks[written.codes])

    def days(self, column: str, form: str) -> np.ndarray:
        """Dates or times in `form`, as `moments` counts them. NaN for a gap or any other cell."""
        from jaxoffpac.logs.reading import column_types

        return column_types.days(self._cells(column), form)

    def frame(self) -> "pd.DataFrame":
        """All the columns under their own names, with the types that pandas would give them."""
        import pandas as pd

        columns = {place: self._series(place) for place in range(len(self.columns))}
        frame, index = pd.DataFrame(columns).set_axis(self.columns, axis=1), self._sheet.labels
        return frame if index is None else frame.set_axis(index[self.positions])

    def _series(self, place: int) -> "pd.Series":
        from jaxoffpac.logs.reading import column_types

        _, cells, stored, *_ = self._sheet.columns[place]
        if stored is not None:
            return stored().take(self.positions).reset_index(drop=True)
        cells, numbers = self._rows_of(cells), None
        is_quantity = place in self._read_as_numbers
        if is_quantity or self._form.decimal_mark or self._sheet.semicolons:
            numbers = cells.readings().settled(*self._marks())
        return column_types.series(cells.written(), numbers, is_quantity)

    def _marks(self) -> tuple[str | None, str, Callable[[], str | None]]:
        usual = "," if self._sheet.semicolons else "."
        return self._form.decimal_mark, usual, lambda: self._mark_of_all_columns

    @functools.cached_property
    def _mark_of_all_columns(self) -> str | None:
        """The decimal mark, if the columns of numbers that show one agree."""
        samples = (c.cells.take(self.positions[:SAMPLE_ROWS]) for c in self._sheet.columns)
        marks = {
            readings.likelier_mark()
            for cells in samples
            if (~np.isnan((readings := cells.readings()).either()) | cells.among(GAP_WORDS)).all()
        } - {None}
        return marks.pop() if len(marks) == 1 else None

    def _places(self, column: str) -> list[int]:
        return self._exact.get(column) or self._folded.get(folded(column), [])

    def _column(self, column: str) -> "RawColumn":
        self.require([column])
        first, *twins = (self._sheet.columns[place] for place in self._places(column))
        for twin in twins:
            one, other = (c.cells.written() for c in (first, twin))
            if not one.texts.take(one.codes).equals(other.texts.take(other.codes)):
                raise InputError(
                    f"There are {len(twins) + 1} columns named '{column}' in {self.name}, and they "
                    "differ. Rename or remove all but one."
                )
        return first

    def _cells(self, column: str) -> "Cells":
        return self._rows_of(self._column(column).cells)

    def _rows_of(self, cells: "Cells") -> "Cells":
        return cells if self._chosen is None else cells.take(self._chosen)

    def _check_rows(self) -> None:
        if self.rows == 0:
            raise InputError(f"There are no rows in {self.name}.")
