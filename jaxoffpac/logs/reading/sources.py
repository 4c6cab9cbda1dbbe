"""Which reader a file or a data frame goes to."""

import os
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jaxoffpac.errors import InputError
from jaxoffpac.logs.reading import frames, text_files
from jaxoffpac.logs.reading.cells import Sheet
from jaxoffpac.logs.reading.layout import (
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Form,
    Frame,
    Tabular,
    is_path,
)


def read(source: Tabular, form: Form) -> tuple[str, Sheet]:
    """What messages call `source`, and what it holds."""
    name = os.fspath(source) if is_path(source) else "the table"
    try:
        return name, _from_file(Path(name), form) if is_path(source) else _from_frame(source)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"Cannot read {name}: {cause[:400].rstrip('.')}.") from error
    finally:
        pa.default_memory_pool().release_unused()


def _from_file(path: Path, form: Form) -> Sheet:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return frames.from_parquet(path)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        from jaxoffpac.logs.reading import workbooks

        return workbooks.read(path, form.skip_rows, form.sheet)
    return text_files.read(path, form.encoding, form.skip_rows, form.separator)


def _from_frame(source: Tabular) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return frames.from_pandas(source)
    if isinstance(source, Frame):
        return frames.from_arrow(pa.table(source))
    hint = " Call its collect() first." * hasattr(source, "collect")
    raise InputError(f"Expected a path or a data frame, not {type(source).__name__}.{hint}")
