"""One column, with its text and gaps, as the inputs of a model."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxoffpac.logs.data.dates import in_days
from jaxoffpac.logs.data.labels import Labels
from jaxoffpac.spreadsheets import NUMBER

UNSEEN = -1


class Column(NamedTuple):
    """Numbers with NaN for a gap, or codes among `labels`."""

    name: str
    values: np.ndarray
    labels: Labels | None = None
    date_form: str | None = None
    """If the numbers are dates or times, how they were written: see `moments`."""

    def numbers(self) -> np.ndarray:
        """The values, or what their labels spell; NaN where that is no number."""
        if self.labels is None:
            return self.values
        spelled = [
            in_days(text, self.date_form) if self.date_form else _number(text)
            for (text,) in self.labels.texts
        ]
        return np.array([*spelled, np.nan])[self.values.astype(int)]

    def codes_in(self, labels: Labels) -> np.ndarray:
        """Each value's code among other labels."""
        if self.labels is not None:
            return np.append(labels.find(self.labels.texts), UNSEEN)[self.values.astype(int)]
        distinct, places = np.unique(self.values, return_inverse=True)
        if self.date_form:
            days = (in_days(text, self.date_form) for (text,) in labels.texts)
            codes = {day: code for code, day in enumerate(days)}
            found = [codes.get(value, UNSEEN) for value in distinct.tolist()]
            return np.where(np.isnan(distinct), labels.find([""])[0], found)[places]
        return labels.find("" if np.isnan(value) else value for value in distinct)[places]


@dataclasses.dataclass(frozen=True)
class Coding:
    """How one column becomes inputs."""

    fill: float = 0.0
    """What stands in for a number's gap."""
    flagged: bool = False
    """Whether a second input marks the gaps."""
    categories: Sequence[int] | None = None
    """The codes that have an indicator each."""
    shares: Sequence[float] = ()
    """The indicators' means, which stand in for any other category."""

    @classmethod
    def of(cls, column: Column, most_categories: int) -> Self:
        if column.labels is None:
            gaps = np.isnan(column.values)
            fill = 0.0 if gaps.all() else float(np.median(column.values[~gaps]))
            return cls(fill, bool(gaps.any()))
        counts = np.bincount(column.values[column.values >= 0].astype(int))
        common = np.sort(np.argsort(-counts, kind="stable")[:most_categories])
        common = common[counts[common] > 0]
        shares = counts[common] / len(column.values)
        return cls(categories=common.tolist(), shares=shares.tolist())

    @property
    def width(self) -> int:
        return 1 + self.flagged if self.categories is None else len(self.categories)

    def unfamiliar(self, values: np.ndarray) -> np.ndarray:
        """Whether each value is a gap where training saw none, or a category that it lacks."""
        if self.categories is None:
            return np.isnan(values) & (not self.flagged)
        return ~np.isin(values, self.categories)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(N, width)."""
        if self.categories is not None:
            indicators = values[:, None] == np.array(self.categories)
            return np.where(indicators.any(1, keepdims=True), indicators, np.array(self.shares))
        gaps = np.isnan(values)
        return np.column_stack([np.where(gaps, self.fill, values), gaps][: self.width])


def encoded(codings: Sequence[Coding], features: np.ndarray) -> np.ndarray:
    """(N, inputs), for one column of `features` per coding."""
    return np.hstack([code(values) for code, values in zip(codings, features.T, strict=True)])


def _number(text: str) -> float:
    return float(text) if NUMBER.fullmatch(text) else np.nan
