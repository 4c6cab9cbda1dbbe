"""A column's cells, either as the text that was written or as the typed values that were stored."""

# Arrow makes its compute functions at run time.
# pyright: reportAttributeAccessIssue=false

import dataclasses
import decimal
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxoffpac.logs.reading import numerals
from jaxoffpac.logs.reading.dates import Moments
from jaxoffpac.logs.reading.numerals import Readings

TEXT = pa.large_string()
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclasses.dataclass(frozen=True)
class Written:
    """Text. Work on it is done once per entry of `texts`, not once per row."""

    texts: pa.Array
    """Trimmed, and never null."""
    codes: np.ndarray
    """(N,): places in `texts`."""
    values: np.ndarray | None = None
    """For each of `texts` that stands for a typed number, that number; else NaN."""

    @classmethod
    def of(cls, texts: pa.Array) -> Self:
        coded = texts.cast(TEXT).fill_null("").dictionary_encode()
        return cls(pc.utf8_trim_whitespace(coded.dictionary), _narrow(coded.indices.to_numpy()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """`parts`, one below another."""
        texts = pa.chunked_array([part.texts for part in parts], TEXT).combine_chunks()
        places = np.arange(len(texts))
        if len(texts) < sum(map(len, parts)) / 2:
            coded = texts.dictionary_encode()
            texts, places = coded.dictionary, coded.indices.to_numpy()
        pieces = np.split(_narrow(places), np.cumsum([len(part.texts) for part in parts]))
        codes = (piece[part.codes] for piece, part in zip(pieces, parts, strict=False))
        return cls(texts, np.concatenate([*codes, pieces[-1]]))

    @classmethod
    def of_objects(cls, cells: Iterable[object]) -> Self:
        """Cells of mixed types, with None for a gap."""
        places: dict[tuple[str, float | None], int] = {}
        codes = [places.setdefault((as_text(c), _as_number(c)), len(places)) for c in cells]
        texts = pc.utf8_trim_whitespace(pa.array([text for text, _ in places], TEXT))
        return cls(texts, np.array(codes, np.int32), np.array([v for _, v in places], float))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> str:
        return self.texts[int(self.codes[row])].as_py()

    def take(self, rows: np.ndarray) -> "Written":
        codes = self.codes[rows]
        used = np.zeros(len(self.texts), bool)
        used[codes] = True
        if used.all():
            return Written(self.texts, codes, self.values)
        values = None if self.values is None else self.values[used]
        places = (np.cumsum(used) - 1).astype(codes.dtype)
        return Written(self.texts.filter(used), places[codes], values)

    def written(self) -> Self:
        """The cells as text."""
        return self

    def distinct(self) -> "Written":
        """The same cells, with each text listed once."""
        coded = self.texts.dictionary_encode()
        return Written(coded.dictionary, coded.indices.to_numpy()[self.codes])

    def readings(self) -> Readings:
        """The cells as numbers."""
        found = numerals.read(self.texts)
        if (values := self.values) is not None:
            found = Readings(*(np.where(np.isnan(values), read, values) for read in found))
        return found.take(self.codes)

    def among(self, words: tuple[str, ...]) -> np.ndarray:
        """The cells that are empty, or one of `words` in any case."""
        return numerals.among(self.texts, ("", *words))[self.codes]

    def exact(self) -> Moments | None:
        """The cells as integers, if all are integers or all are typed times."""
        whole = numerals.whole(self.texts)
        return None if whole is None else Moments(whole[self.codes])

    def entries(self) -> list[pa.ChunkedArray]:
        """A column for each entry, if the cells are equally long lists."""
        return []


@dataclasses.dataclass(frozen=True)
class Typed:
    """Numbers, booleans, times or nested values."""

    array: pa.ChunkedArray

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: np.ndarray) -> "Typed":
        return Typed(self.array.take(rows))

    def written(self) -> Written:
        kind = self.array.type
        if not pa.types.is_primitive(kind) or pa.types.is_null(kind):
            return Written.of_objects(self.array.to_pylist())
        coded = self.array.combine_chunks().dictionary_encode(null_encoding="encode")
        distinct = coded.dictionary
        if pa.types.is_floating(kind):
            values = distinct.to_numpy(zero_copy_only=False) + 0  # -0.0 is 0.0.
            distinct = pa.array(values.astype(str), mask=np.isnan(values))
        elif pa.types.is_temporal(kind):
            distinct = pa.array(map(as_text, distinct.to_pylist()), TEXT)
        return Written(distinct.cast(TEXT).fill_null(""), coded.indices.to_numpy())

    def readings(self) -> Readings:
        if pa.types.is_duration(self.array.type):
            days = self.array.to_numpy() / np.timedelta64(1, "D")
            return Readings(days, days)
        if pa.types.is_temporal(self.array.type):
            return Readings(*np.full((2, len(self)), np.nan))
        if not pa.types.is_primitive(self.array.type):
            return self.written().readings()
        values = self.array.cast(pa.float64(), safe=False).to_numpy()
        return Readings(values, values)

    def among(self, words: tuple[str, ...]) -> np.ndarray:
        return self.array.is_null(nan_is_null=True).to_numpy()

    def exact(self) -> Moments | None:
        kind = self.array.type
        if self.array.null_count:
            return None
        if pa.types.is_integer(kind):
            return Moments(self.array.to_numpy())
        if unit := getattr(kind, "unit", None):
            ticks = self.array.cast(pa.int64() if kind.bit_width == 64 else pa.int32())
            return Moments(ticks.to_numpy(), TICKS_PER_SECOND[unit])
        return None

    def entries(self) -> list[pa.ChunkedArray]:
        if not isinstance(self.array.type, LISTS):
            return []
        lengths = pc.list_value_length(self.array).unique().drop_null().to_pylist()
        size = lengths[0] if len(lengths) == 1 else 0
        return [pc.list_element(self.array, place) for place in range(size)]


Cells = Written | Typed
"""Text is parsed once for each distinct cell, and typed values not at all. Both offer the same."""


class RawColumn(NamedTuple):
    name: str
    cells: Cells
    stored: Callable[[], pd.Series] | None = None
    """Gives the column with its source's own type, unless the source was text."""
    categorical: bool = False
    vector: str | None = None
    """The column of vectors of which this is one entry."""


class Sheet(NamedTuple):
    """What a source holds."""

    columns: list[RawColumn]
    notes: tuple[str, ...] = ()
    """What the user should know of how it was read."""
    advice: str = ""
    """What may have gone wrong, should a column be missing."""
    semicolons: bool = False
    """Whether they separate the cells, as they do where the comma is the decimal mark."""
    labels: pd.Index | None = None
    """A data frame's index, if it tells the rows apart."""


def as_text(cell: object) -> str:
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell).encode(errors="backslashreplace").decode()


def _as_number(cell: object) -> float | None:
    if not isinstance(cell, numbers.Real | decimal.Decimal):
        return None
    try:
        return float(cell)
    except OverflowError:
        return np.inf


def _narrow(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))
