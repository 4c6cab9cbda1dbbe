"""Each kind of file that the docs name reads as a plain CSV file does."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlwt

import jaxoffpac as jo
from jaxoffpac.logs.reading.table_writer import write_table

FRAME = pd.DataFrame(
    {
        "episode": ["ann", "ann", "ann", "bo", "bo"],
        "state": ["low", "high", "low", "high", "high"],
        "action": ["wait", "call", "call", "wait", "call"],
        "reward": [0.5, 1.0, -2.25, 0.0, 3.0],
    }
)
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def compressed(path):
    with pa.CompressedOutputStream(str(path), CODECS[path.suffix]) as stream:
        stream.write(FRAME.to_csv(index=False).encode())


def with_merged_cells(path):
    engine = "odf" if path.suffix == ".ods" else "openpyxl"
    FRAME.set_index(["episode", "state"]).to_excel(path, engine=engine, startrow=2, startcol=1)


def old_excel(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Log")
    for (row, column), cell in np.ndenumerate(np.r_[[FRAME.columns], FRAME.to_numpy()]):
        if (row, column) not in ((1, 0), (2, 0), (3, 0)):
            sheet.write(row, column, cell)
    sheet.write_merge(1, 3, 0, 0, "ann")
    book.save(path)


def by_the_package(path):
    write_table(FRAME.astype(dict.fromkeys(["episode", "state", "action"], "category")), path)


WRITERS = {
    **dict.fromkeys([".csv.gz", ".csv.bz2", ".csv.zst"], compressed),
    **dict.fromkeys([".xlsx", ".xlsm", ".ods"], with_merged_cells),
    **dict.fromkeys([".csv", ".tsv", ".parquet", ".pq"], by_the_package),
    ".xls": old_excel,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.filterwarnings("error::DeprecationWarning:jaxoffpac")
def test_a_file_reads_as_its_frame_does(suffix, tmp_path):
    WRITERS[suffix](path := tmp_path / f"log{suffix}")
    found, expected = jo.read_log(path), jo.read_log(FRAME)
    for name in "states", "actions", "rewards", "next_states", "terminated":
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("label", ["plain", 'a "b", c\nd', "é\t"])
@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_text_is_written_whole(label, suffix, separator, tmp_path):
    frame = pd.DataFrame({label: pd.Categorical([label, "x"]), "number": [0.1, np.nan]})
    write_table(frame, path := tmp_path / f"table{suffix}")
    pd.testing.assert_frame_equal(pd.read_csv(path, sep=separator), frame.astype({label: str}))
