"""The tree whose actions have the highest total score, as policytree finds it.

Up to depth 2 the search is exhaustive. The totals for all pairs of questions come from one table
of bins against bins, so the rows are passed over once for each action.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxoffpac.logs.data.columns import Column
from jaxoffpac.logs.learning.questions import Candidates, is_exact
from jaxoffpac.logs.predict import Leaf, Question, Split, Tree

MOST_COLUMNS = 60
# The bins of all columns together, and the range for one.
ALL_BINS, BINS = 640, (8, 64)
# The share of a question's cost that a rounder number in it is worth.
ROUNDING_COST = 0.05


class Bins(NamedTuple):
    questions: list[Question]
    members: sparse.csr_array
    """(N, bins): each row is in one bin of each column."""
    answers: sparse.csr_array
    """(questions, bins)."""

    @classmethod
    def of(cls, columns: Sequence[Candidates]) -> Self:
        offsets = np.cumsum([0, *(each.answers.shape[1] for each in columns)])
        places = (np.column_stack([each.bins for each in columns]) + offsets[:-1]).ravel()
        starts = np.arange(0, len(places) + 1, len(columns))
        return cls(
            [question for each in columns for question in each.questions],
            sparse.csr_array((np.ones(len(places)), places, starts)),
            sparse.csr_array(sparse.block_diag([1.0 * each.answers for each in columns])),
        )

    def halves(self, values: np.ndarray) -> np.ndarray:
        """(2, questions): the totals of (N,) `values` for yes and for no."""
        yes = self.answers @ (self.members.T @ values)
        return np.array([yes, values.sum() - yes])

    def quarters(self, values: np.ndarray) -> np.ndarray:
        """The same for two questions, by second answer, first answer, second and first question."""
        crossed = (self.members.T @ (sparse.diags_array(values) @ self.members)).toarray()
        both, (yes, no) = self.answers @ (self.answers @ crossed).T, self.halves(values)
        return np.array([[both, yes[:, None] - both], [yes - both, no[:, None] - yes + both]])


@dataclasses.dataclass(frozen=True)
class Search:
    cost: float
    """What each question must add to the total."""
    fewest_rows: int
    """In a leaf."""

    def tree(self, columns: Sequence[Column], gains: np.ndarray, depth: int) -> Tree:
        """For each action's (N, A) `gains` in the rows of `columns`."""
        if not (candidates := self.candidates(columns, gains)):
            return _leaf(gains)
        found = self.best(Bins.of(candidates), gains, depth)
        return self._polished(found, np.column_stack([each.values for each in columns]), gains)

    def candidates(self, columns: Sequence[Column], gains: np.ndarray) -> list[Candidates]:
        """Of very many columns, those whose best single question earns most."""
        most = int(np.clip(ALL_BINS // max(len(columns), 1), *BINS))
        found = [Candidates.of(place, each, gains, most) for place, each in enumerate(columns)]
        found = [each for each in found if each.questions]
        if len(found) > MOST_COLUMNS:
            found.sort(key=lambda one: -self._as_leaves(Bins.of([one]).halves, gains).sum(0).max())
        return found[:MOST_COLUMNS]

    def best(self, bins: Bins, gains: np.ndarray, depth: int) -> Tree:
        """Past depth 2, each question is the first of the best tree of depth 2 from there."""
        if not depth:
            return _leaf(gains)
        halves = self._as_leaves(bins.halves, gains)
        if depth > 1:
            divided = self._as_leaves(bins.quarters, gains).sum(0).max(1)
            halves = np.maximum(halves, divided - self.cost)
        worth = halves.sum(0) - self.cost
        if worth[first := int(worth.argmax())] <= gains.sum(0).max():
            return _leaf(gains)
        answers = bins.members @ bins.answers[[first]].toarray()[0] > 0
        yes, no = (
            self.best(bins._replace(members=bins.members[rows]), gains[rows], depth - 1)
            for rows in (answers, ~answers)
        )
        return yes if yes == no else Split(bins.questions[first], yes, no)

    def _as_leaves(
        self, totals: Callable[[np.ndarray], np.ndarray], gains: np.ndarray
    ) -> np.ndarray:
        """What each set of rows earns under its best action, if it is large enough for a leaf."""
        best = functools.reduce(np.maximum, map(totals, gains.T))
        return np.where(totals(np.ones(len(gains))) >= self.fewest_rows, best, -np.inf)

    def _polished(self, tree: Tree, features: np.ndarray, gains: np.ndarray) -> Tree:
        """With each threshold moved to the best of all the rows' values, and then rounded."""
        match tree:
            case Leaf():
                return tree
            case Split():
                question, below = tree.question, (tree.yes, tree.no)
                if question.kind in ("<=", ">"):
                    yes, no = (gains[np.arange(len(gains)), b.actions(features)] for b in below)
                    cut = self._best_cut(question, features[:, question.column], yes - no)
                    question = question._replace(values=(cut,))
                answers = question.answers(features)
                sides = zip(below, (answers, ~answers), strict=True)
                return Split(
                    question, *(self._polished(b, features[s], gains[s]) for b, s in sides)
                )

    def _best_cut(self, question: Question, values: np.ndarray, leads: np.ndarray) -> float:
        known, sign = ~np.isnan(values), 1 if question.kind == "<=" else -1
        cuts, places = np.unique(values[known], return_inverse=True)
        below = np.cumsum(np.bincount(places))
        yes = below if sign > 0 else known.sum() - below
        if not (fits := np.minimum(yes, len(values) - yes) >= self.fewest_rows).any():
            return question.values[0]
        worth = np.where(fits, sign * np.cumsum(np.bincount(places, leads[known])), -np.inf)
        at = int(worth.argmax())
        middle = cuts[at] if (cuts == cuts.round()).all() else cuts[at : at + 2].mean()
        for digits in range(1, 17):
            cut = float(f"{middle:.{digits}g}")
            place = np.searchsorted(cuts, cut, "right") - 1
            # A row at the cut must not change sides with the type that it is stored in.
            safe = is_exact(cut) or not np.isclose(cuts, cut, rtol=1e-6, atol=0).any()
            if place >= 0 and safe and worth[place] >= worth[at] - ROUNDING_COST * self.cost:
                return cut
        return float(cuts[at])


def _leaf(gains: np.ndarray) -> Leaf:
    return Leaf(int(gains.sum(0).argmax()))
