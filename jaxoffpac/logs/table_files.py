"""Data frames as CSV, TSV or Parquet files: written whole, and never silently overwritten."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from jaxoffpac import folders
from jaxoffpac.errors import InputError
from jaxoffpac.logs.reading.layout import PARQUET_SUFFIXES
from jaxoffpac.spreadsheets import as_cell

if TYPE_CHECKING:
    import pandas as pd


def check_table_path(path: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse a destination that `write_table` would refuse, before any work is done."""
    if path.is_dir() or path.suffix.lower() not in (".csv", ".tsv", *PARQUET_SUFFIXES):
        raise InputError(f"Cannot write {path}: name a file that ends in .csv, .tsv or .parquet.")
    folders.check_spared(path, inputs)
    folders.check_creatable(path.parent)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def write_table(frame: "pd.DataFrame", path: Path, overwrite: bool = False) -> None:
    """Write `frame`, whose text columns must be categorical."""
    import duckdb

    check_table_path(path, overwrite)
    suffix = path.suffix.lower()
    if suffix not in PARQUET_SUFFIXES:
        texts = frame.select_dtypes("category")
        frame = frame.copy(deep=False)
        for name in texts:
            frame[name] = frame[name].map(as_cell)
        frame = frame.rename(columns=as_cell)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent.absolute()) as scratch:
        draft = Path(scratch, "table")
        database = duckdb.connect()
        database.execute("SET enable_progress_bar = false")
        try:
            if suffix in PARQUET_SUFFIXES:
                database.from_df(frame).write_parquet(str(draft))
            else:
                database.from_df(frame).write_csv(str(draft), sep="\t" if suffix == ".tsv" else ",")
        except duckdb.IOException as error:
            raise InputError(f"Cannot write {path}: {error}") from error
        draft.replace(path)
