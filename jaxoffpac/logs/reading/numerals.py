"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (12) or 12-."""

# Arrow makes its compute functions at run time.
# pyright: reportAttributeAccessIssue=false

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxoffpac.logs.predict import GAP_WORDS, narrowed

DIGITS_WITHOUT_LETTERS = "^[^A-Za-z]*[0-9\uff10-\uff19][^A-Za-z]*$"
NEGATIVE = re.compile(r"\((.+)\)|(.+)-|[\u2212\u2013](.+)")
POINT_OR_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


class Readings(NamedTuple):
    """Cells as numbers under either decimal mark; NaN where they are none."""

    point: np.ndarray
    comma: np.ndarray

    def take(self, places: np.ndarray) -> "Readings":
        point = self.point[places]
        return Readings(point, point if self.comma is self.point else self.comma[places])

    def either(self) -> np.ndarray:
        return np.fmax(self.point, self.comma)

    def differ(self) -> np.ndarray:
        """The cells such as 1,200, which are a different number under each mark."""
        return (self.point < self.comma) | (self.point > self.comma)

    def likelier_mark(self) -> str | None:
        """The mark under which more cells are numbers."""
        lead = np.isnan(self.comma).sum() - np.isnan(self.point).sum()
        return None if lead == 0 else "." if lead > 0 else ","

    def settled(
        self, stated: str | None, usual: str, elsewhere: Callable[[], str | None]
    ) -> np.ndarray | None:
        """The one right reading, if the cells, the user or the table's other columns tell it."""
        if self.point is self.comma:
            return self.point
        mark = self.likelier_mark()
        if (differ := self.differ()).any():
            mark = stated or mark or elsewhere()
            only_points = (np.abs(self.point) < np.abs(self.comma))[differ].all()
            if not stated and mark != usual and (mark == "," or not only_points):
                return None
        return self.comma if mark == "," else self.point


def read(texts: pa.Array) -> Readings:
    """Both readings of `texts`. True and yes are 1; false and no are 0."""
    if (values := plain(texts)) is not None:
        if not (grouped := matches(texts, POINT_OR_THOUSANDS)).any():
            return Readings(values, values)
        others = np.where(matches(texts, r"\."), np.nan, values)
        return Readings(
            values, np.where(grouped, np.round(1000 * values.clip(-1000, 1000)), others)
        )
    point, comma = _under(texts, ".", ","), _under(texts, ",", ".")
    if not (unread := np.isnan(point) & np.isnan(comma)).any():
        return Readings(point, comma)
    if (odd := unread & matches(texts, DIGITS_WITHOUT_LETTERS)).any():
        tidied = pa.array(map(_tidied, texts.filter(odd).to_pylist()), pa.string())
        point[odd], comma[odd] = _under(tidied, ".", ","), _under(tidied, ",", ".")
    for value, words in enumerate([("false", "no"), ("true", "yes")]):
        found = among(texts, words)
        point[found] = comma[found] = value
    return Readings(point, comma)


def plain(texts: pa.Array) -> np.ndarray | None:
    """`texts` as numbers, if each is a gap or is written as a program writes numbers."""
    try:
        return _floats(pc.if_else(among(texts, GAP_WORDS), None, texts))
    except pa.ArrowInvalid:
        return None


def whole(texts: pa.Array) -> np.ndarray | None:
    """`texts` as exact integers, if they all are."""
    try:
        return texts.cast(pa.int64()).to_numpy() if matches(texts, r"^-?\d+$").all() else None
    except pa.ArrowInvalid:
        return None


def among(texts: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    """Which `texts` are one of `words`, in any case."""
    return np.asarray(pc.is_in(pc.ascii_lower(texts), pa.array(words, texts.type)))


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern), bool)


def _under(texts: pa.Array, mark: str, other: str) -> np.ndarray:
    group = f"[{other} '_]"
    digits = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    valid = matches(texts, rf"^[+-]?(({digits})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$")
    bare = pc.replace_substring_regex(pc.if_else(valid, texts, None), group, "")
    return _floats(pc.replace_substring(bare, mark, "."))


def _floats(texts: pa.Array) -> np.ndarray:
    return np.array(texts.cast(pa.float64()), float)


def _tidied(text: str) -> str:
    text = narrowed(text).replace("\u2019", "'")
    negative = NEGATIVE.fullmatch(text)
    return f"-{negative[negative.lastindex or 0]}" if negative else text
