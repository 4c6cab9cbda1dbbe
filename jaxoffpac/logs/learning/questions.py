"""The questions that a tree may ask of a column, as sets of the column's bins."""

import itertools
from typing import NamedTuple, Self

import numpy as np

from jaxoffpac.logs.data.columns import Column
from jaxoffpac.logs.predict import Question

# Up to so many categories, every subset is a candidate. Of numbers, each value is.
FEW_CATEGORIES, FEW_VALUES = 6, 12
MOST_ORDERED_ACTIONS = 3


class Candidates(NamedTuple):
    questions: list[Question]
    bins: np.ndarray
    """(N,): rows in one bin answer all the questions alike."""
    answers: np.ndarray
    """(questions, bins)."""

    @classmethod
    def of(cls, place: int, column: Column, scores: np.ndarray, most_bins: int) -> Self:
        """For the column at `place`, given each action's (N, A) `scores` in its rows."""
        values = column.values
        if column.labels is None:
            questions, bins = _about_numbers(place, values, most_bins)
            questions = [each for each in questions if not (column.date_form and each.kind == "in")]
        else:
            questions, bins = _about_categories(place, values.astype(int), scores, most_bins)
        _, examples, bins = np.unique(bins, return_index=True, return_inverse=True)
        cells = np.broadcast_to(values[examples, None], (len(examples), place + 1))
        answers = np.array([each.answers(cells) for each in questions], bool)
        answers = answers.reshape(len(questions), len(examples))
        # A question and its opposite split alike. The first to do so is the plainest.
        splits, kept = np.unique(answers ^ answers[:, :1], axis=0, return_index=True)
        kept = np.sort(kept[splits.any(1)])
        return cls([questions[each] for each in kept], bins, answers[kept])


def is_exact(number: float) -> bool:
    """Whether it reads the same from text, a double and a float32, as 0.25 and not 0.2."""
    return number.is_integer() or float(np.float32(number)) == float(f"{number:.7g}") == number


def _about_numbers(
    place: int, values: np.ndarray, most_bins: int
) -> tuple[list[Question], np.ndarray]:
    """Cuts at quantiles. A gap answers no, so "<=" and ">" put it on either side."""
    gaps = np.isnan(values)
    cuts, questions = np.unique(values[~gaps]), [Question(place, "known")]
    few = len(cuts) <= min(FEW_VALUES, most_bins)
    singles = [
        Question(place, "in", (float(each),)) for each in cuts[::-1] if few and is_exact(each)
    ]
    if len(cuts) > most_bins:
        levels = np.arange(1, most_bins) / most_bins
        cuts = np.unique(np.quantile(values[~gaps], levels, method="lower"))
    ordered = [Question(place, kind, (float(cut),)) for kind in ("<=", ">") for cut in cuts]
    questions += singles + ordered if len(cuts) <= 2 else ordered + singles
    return questions, np.where(gaps, -1, np.searchsorted(cuts, values))


def _about_categories(
    place: int, codes: np.ndarray, scores: np.ndarray, most_bins: int
) -> tuple[list[Question], np.ndarray]:
    """Each common category, and the runs of them in order of one action's lead over another."""
    present, places, counts = np.unique(codes, return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:most_bins]
    sizes = range(1, len(common) + 1 if len(present) <= FEW_CATEGORIES else 2)
    sets = [[*each] for size in sizes for each in itertools.combinations(common, size)]
    if len(present) > FEW_CATEGORIES:
        best = np.argsort(-scores.sum(0), kind="stable")[:MOST_ORDERED_ACTIONS]
        for first, second in itertools.combinations(best, 2):
            advantages = np.bincount(places, scores[:, first] - scores[:, second]) / counts
            order = common[np.argsort(advantages[common])]
            sets += [[*part] for at in range(len(order)) for part in (order[at:], order[: at + 1])]
    listed = (tuple(map(float, np.sort(present[each]))) for each in sorted(sets, key=len))
    questions = [Question(place, "in", each) for each in listed]
    return questions, np.where(np.isin(places, common), places, -1)
