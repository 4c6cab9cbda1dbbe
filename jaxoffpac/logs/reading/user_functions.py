"""Calling a user's function on a log's rows, and pairing its answers with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.predict import folded

if TYPE_CHECKING:
    import pandas as pd


def answer_for(
    function: Callable[[pd.DataFrame], Any], frame: pd.DataFrame, source: pd.Index, rows: np.ndarray
) -> Any:
    """The function's answer, with an entry for each row of `frame` if it has one for each at all.

    An answer may be in the frame's order, be labelled by the frame's index, or have been made
    beforehand for the whole source.

    Args:
        source: The source's index.
        rows: The source's row that each of the frame's stands for.
    """
    import pandas as pd

    def is_ready_made(answer: Any) -> bool:
        """Such an answer stays as it is when the rows are reversed."""
        again = function(frame.iloc[::-1].copy())
        first, second = (np.asarray(each, object) for each in (answer, again))
        return first.shape == second.shape and pd.Series(first.ravel()).equals(
            pd.Series(second.ravel())
        )

    answer = function(frame.copy())
    if isinstance(answer, pd.Series | pd.DataFrame):
        if answer.index.equals(frame.index):
            return answer
        is_numbered = answer.index.equals(pd.RangeIndex(len(frame)))
        if is_numbered and not (source.isin(answer.index).all() and is_ready_made(answer)):
            return answer
        return _aligned(answer, frame, source, rows)
    is_listed = isinstance(answer, list) or bool(getattr(answer, "ndim", 0))
    if not is_listed or len(answer) != len(source) or np.array_equal(rows, np.arange(len(source))):
        return answer
    return (
        np.array(answer, getattr(answer, "dtype", object))[rows]
        if is_ready_made(answer)
        else answer
    )


def _aligned(
    answer: pd.Series | pd.DataFrame, frame: pd.DataFrame, source: pd.Index, rows: np.ndarray
) -> pd.Series | pd.DataFrame:
    if not answer.index.is_unique:
        raise InputError(
            "The function's answer has an index with repeated labels, so it cannot be paired with "
            "the rows. Keep the index and the order of the rows that it is given."
        )
    places = answer.index.get_indexer(frame.index)
    places = np.where(places < 0, answer.index.get_indexer(source[rows]), places)
    if (places < 0).any():
        raise InputError(
            f"The function's answer has no entry for row {rows[places.argmin()] + 1}, whose index "
            f"is {source[rows[places.argmin()]]!s:.60}. Keep the index of the rows that it is "
            "given, or return an array in their order."
        )
    return answer.iloc[places]


def column_named(frame: pd.DataFrame, name: str) -> str:
    """The frame's spelling of a column's name."""
    for spelling in (str, folded):
        if found := [each for each in frame.columns if spelling(each) == spelling(name)]:
            return found[0]
    listed = ", ".join(map(str, frame.columns[:30]))
    raise InputError(f"The policy needs the column '{name}', and the log has only: {listed:.400}.")
