"""pandas, Polars and Arrow tables and Parquet files, all by way of Arrow."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxoffpac.logs.reading import limits
from jaxoffpac.logs.reading.cells import TEXT, Cells, RawColumn, Sheet, Typed, Written

# Arrow would read a mixture, such as 0.5 and True or a date and a time, as one type.
UNMIXED = ("string", "boolean", "integer", "floating", "mixed-integer-float")
COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


def from_pandas(frame: pd.DataFrame) -> Sheet:
    """The frame's columns, and those levels of its index that have names."""
    limits.check_rows(len(frame), "the table")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    # With a name, pandas could not tell the index from the column that it becomes.
    index = frame.index.set_names([None] * frame.index.nlevels) if frame.index.is_unique else None
    frame = frame.reset_index(levels) if levels else frame.copy(deep=not COPIES_ON_WRITE)
    frame.index = pd.RangeIndex(len(frame))
    columns = [_from_series(str(name), series) for name, series in frame.items()]
    return _with_vectors_spread(columns)._replace(labels=index)


def from_arrow(table: pa.Table) -> Sheet:
    limits.check_rows(len(table), "the table")
    table.validate(full=True)  # A damaged file may hold text that is not UTF-8.
    return _with_vectors_spread(
        [
            RawColumn(name, _from_array(array), array.to_pandas, pa.types.is_dictionary(array.type))
            for name, array in zip(table.column_names, table.columns, strict=True)
        ]
    )


def from_parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    with path.open("rb") as file, parquet.ParquetFile(file) as content:
        limits.check_rows(content.metadata.num_rows, str(path))
        return from_arrow(content.read(use_threads=False))


def from_objects(series: pd.Series) -> Cells:
    """Typed cells where Arrow has one type that holds them all unchanged, and else their text."""
    kind = pd.api.types.infer_dtype(series)
    is_plain = series.dtype.kind in "biufmM" or kind in UNMIXED
    if is_plain or pd.api.types.is_list_like(series.get(series.first_valid_index())):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
            return _from_array(pa.table({"": pa.array(series)})[0])
    return Written.of_objects(np.where(series.isna(), np.array(None), series.astype(object)))


def _from_series(name: str, series: pd.Series) -> RawColumn:
    if series.dtype.name != "category":
        return RawColumn(name, from_objects(series), series.copy)
    categories = from_objects(pd.Series([*series.cat.categories, None], dtype=object))
    codes = series.cat.codes.to_numpy(np.int32) % len(categories)
    return RawColumn(name, categories.take(codes), series.copy, categorical=True)


def _from_array(array: pa.ChunkedArray) -> Cells:
    if pa.types.is_dictionary(array.type):
        if not _is_text(kind := array.type.value_type):
            return Typed(array.cast(kind))
        texts = (chunk.dictionary.cast(TEXT).take(chunk.indices) for chunk in array.chunks)
        return Written.joined([*map(Written.of, texts)])
    if _is_text(array.type):
        return Written.joined([*map(Written.of, array.chunks)])
    return Typed(array.cast(pa.float32()) if pa.types.is_float16(array.type) else array)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _with_vectors_spread(columns: list[RawColumn]) -> Sheet:
    """A column `x` of equally long lists also gives `x_0`, `x_1`, ..."""
    names = {column.name for column in columns}
    entries = [
        RawColumn(f"{name}_{place}", _from_array(entry), entry.to_pandas, vector=name)
        for name, cells, *_ in columns
        if f"{name}_0" not in names
        for place, entry in enumerate(cells.entries())
    ]
    return Sheet(columns + entries)
