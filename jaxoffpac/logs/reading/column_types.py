"""The type that pandas or a database would give a column."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxoffpac.logs.data.log import Storage
from jaxoffpac.logs.predict import GAP_WORDS, in_days
from jaxoffpac.logs.reading import numerals
from jaxoffpac.logs.reading.cells import Cells, Typed, Written


def series(cells: Written, numbers: np.ndarray | None, is_quantity: bool) -> pd.Series:
    """Integers, booleans, numbers or text, with NaN for gaps.

    Args:
        numbers: The cells under the table's decimal mark, if that needs more than a plain reading.
        is_quantity: Whether the log uses the column as numbers, so that 007 is no code.
    """
    gaps = cells.among(GAP_WORDS)
    if not gaps.all() and cells.among((*GAP_WORDS, "true", "false")).all():
        truths = pd.Series(cells.readings().point == 1)
        return truths.astype(object).mask(gaps) if gaps.any() else truths
    if numbers is None and (plain := numerals.plain(cells.texts)) is not None:
        numbers = plain[cells.codes]
    is_code = not is_quantity and numerals.matches(cells.texts, r"^0\d").any()
    has_words = (cells.among(("yes", "no")) & ~gaps).any()
    if numbers is None or is_code or has_words or (np.isnan(numbers) & ~gaps).any():
        texts = cells.texts.take(cells.codes).to_pandas()
        return texts.mask(cells.among(()))
    exact = cells.exact()
    return pd.Series(numbers if exact is None else exact.ticks)


def days(cells: Cells, form: str) -> np.ndarray:
    if isinstance(cells, Typed) and pa.types.is_timestamp(cells.array.type):
        seconds = cells.array.to_numpy().astype("datetime64[s]")
        return (seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    written = cells.written()
    found = [in_days(text, form) for text in written.texts.to_pylist()]
    return np.array(found)[written.codes]


def storage(cells: Cells, source_has_types: bool) -> Storage:
    """Numbers are text if the source stores them so, or has words such as NA among them."""
    if source_has_types and isinstance(cells, Written):
        return "text"
    if isinstance(cells, Typed) and pa.types.is_floating(cells.array.type):
        return "real"
    written = cells.written()
    if written.among((*GAP_WORDS, "true", "false", "yes", "no")).all():
        return "boolean"
    filled = written.take(np.flatnonzero(~written.among(())))
    if filled.exact() is not None:
        return "integer"
    plain = numerals.plain(filled.texts)
    return "text" if plain is None or np.isnan(plain).any() else "real"
