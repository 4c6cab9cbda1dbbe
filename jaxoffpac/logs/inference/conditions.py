"""Conditions on a log's named columns, and how they read."""

import math
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxoffpac.logs.data.columns import Column
from jaxoffpac.logs.data.dates import readable
from jaxoffpac.logs.policies.wording import listing
from jaxoffpac.spreadsheets import NUMBER

MOST_LISTED = 6


class Condition(Protocol):
    @property
    def column(self) -> Column: ...

    def holds(self, rows: np.ndarray) -> np.ndarray: ...

    def text(self, rows: np.ndarray) -> str:
        """In words that fit `rows`, which are those that meet it."""
        ...

    def within(self, earlier: Self) -> Self:
        """Both this and an earlier one on the same column."""
        ...


class Between(NamedTuple):
    """Numbers above `low`, and up to `high`."""

    column: Column
    low: float
    high: float
    gaps: bool

    def holds(self, rows: np.ndarray) -> np.ndarray:
        values = self.column.values[rows]
        return np.where(np.isnan(values), self.gaps, (values > self.low) & (values <= self.high))

    def text(self, rows: np.ndarray) -> str:
        name, values = self.column.name, self.column.values[rows]
        gaps = np.isnan(values)
        if gaps.all():
            return f"{name} is empty"
        limits = [f"above {_number(self.low, self.column)}"] * (self.low > -np.inf)
        limits += [f"up to {_number(self.high, self.column)}"] * (self.high < np.inf)
        if limits and np.nanmin(values) == np.nanmax(values):
            limits = [_number(np.nanmin(values), self.column)]
        return f"{name} is {' and '.join(limits) or 'not empty'}" + " or empty" * bool(gaps.any())

    def within(self, earlier: Self) -> Self:
        low, high = max(self.low, earlier.low), min(self.high, earlier.high)
        return self._replace(low=low, high=high, gaps=self.gaps and earlier.gaps)


class Among(NamedTuple):
    column: Column
    codes: np.ndarray

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(self.column.values[rows], self.codes)

    def text(self, rows: np.ndarray) -> str:
        name, values, labels, _ = self.column
        assert labels is not None
        counts = np.bincount(values[rows].astype(int))
        own = np.flatnonzero(counts)
        others = np.setdiff1d(np.flatnonzero(np.bincount(values.astype(int))), self.codes)
        words = [text or "empty" for (text,) in labels.texts]
        is_run = not ((others > own[0]) & (others < own[-1])).any()
        if len(own) > 2 and is_run and all(NUMBER.fullmatch(words[code]) for code in own):
            return f"{name} is from {words[own[0]]} to {words[own[-1]]}"
        if 0 < len(others) <= MOST_LISTED < len(own):
            return f"{name} is not {listing([words[code] for code in others], 'or')}"
        if len(own) <= MOST_LISTED:
            return f"{name} is {listing([words[code] for code in own], 'or')}"
        commonest = [words[code] for code in np.argsort(-counts, kind="stable")[: MOST_LISTED - 2]]
        return f"{name} is {', '.join(commonest)} or one of {len(own) - len(commonest):,} others"

    def within(self, earlier: Self) -> Self:
        return self._replace(codes=np.intersect1d(self.codes, earlier.codes))


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to just under `high`."""
    first = -math.ceil(math.log10(max(abs(low), abs(high))))
    nearby = (round(x, n) for n in range(first, first + 16) for x in (low, (low + high) / 2))
    return next((each for each in nearby if low <= each < high), low)


def _number(value: float, column: Column) -> str:
    form = math.isfinite(value) and column.date_form
    return readable(value, form) if form else f"{value:z.12g}"
