"""The policy tree (Zhou, Athey and Wager, 2023) with the best total score, less a cost per split.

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

    def tree(self, columns: Sequence[Column], scores: np.ndarray, depth: int) -> Tree:
        """For each action's (N, A) `scores` in the rows of `columns`."""
        if not (candidates := self.candidates(columns, scores)):
            return _leaf(scores)
        found = self.best(Bins.of(candidates), scores, depth)
        return self._polished(found, np.column_stack([each.values for each in columns]), scores)

    def candidates(self, columns: Sequence[Column], scores: np.ndarray) -> list[Candidates]:
        """Of very many columns, those whose best single question earns most."""
        most = int(np.clip(ALL_BINS // max(len(columns), 1), *BINS))
        found = [Candidates.of(place, each, scores, most) for place, each in enumerate(columns)]
        found = [each for each in found if each.questions]
        if len(found) > MOST_COLUMNS:
            found.sort(key=lambda one: -self._as_leaves(Bins.of([one]).halves, scores).sum(0).max())
        return found[:MOST_COLUMNS]

    def best(self, bins: Bins, scores: np.ndarray, depth: int) -> Tree:
        """Past depth 2, each question is the first of the best tree of depth 2 from there."""
        if not depth:
            return _leaf(scores)
        halves = self._as_leaves(bins.halves, scores)
        if depth > 1:
            divided = self._as_leaves(bins.quarters, scores).sum(0).max(1)
            halves = np.maximum(halves, divided - self.cost)
        objective = halves.sum(0) - self.cost
        if objective[first := int(objective.argmax())] <= scores.sum(0).max():
            return _leaf(scores)
        answers = bins.members @ bins.answers[[first]].toarray()[0] > 0
        yes, no = (
            self.best(bins._replace(members=bins.members[rows]), scores[rows], depth - 1)
            for rows in (answers, ~answers)
        )
        return yes if yes == no else Split(bins.questions[first], yes, no)

    def _as_leaves(
        self, totals: Callable[[np.ndarray], np.ndarray], scores: np.ndarray
    ) -> np.ndarray:
        """What each set of rows earns under its best action, if it is large enough for a leaf."""
        best = functools.reduce(np.maximum, map(totals, scores.T))
        return np.where(totals(np.ones(len(scores))) >= self.fewest_rows, best, -np.inf)

    def _polished(self, tree: Tree, features: np.ndarray, scores: np.ndarray) -> Tree:
        """With each threshold moved to the best of all the rows' values, and then rounded."""
        if isinstance(tree, Leaf):
            return tree
        question, below = tree.question, (tree.yes, tree.no)
        if question.kind in ("<=", ">"):
            yes, no = (scores[np.arange(len(scores)), b.actions(features)] for b in below)
            cut = self._best_cut(question, features[:, question.column], yes - no)
            question = question._replace(values=(cut,))
        answers = question.answers(features)
        sides = zip(below, (answers, ~answers), strict=True)
        return Split(question, *(self._polished(b, features[s], scores[s]) for b, s in sides))

    def _best_cut(self, question: Question, values: np.ndarray, advantages: np.ndarray) -> float:
        known, sign = ~np.isnan(values), 1 if question.kind == "<=" else -1
        cuts, places = np.unique(values[known], return_inverse=True)
        below = np.cumsum(np.bincount(places))
        yes = below if sign > 0 else known.sum() - below
        if not (fits := np.minimum(yes, len(values) - yes) >= self.fewest_rows).any():
            return question.values[0]
        objective = np.where(
            fits, sign * np.cumsum(np.bincount(places, advantages[known])), -np.inf
        )
        at = int(objective.argmax())
        middle = cuts[at] if (cuts == cuts.round()).all() else cuts[at : at + 2].mean()
        for digits in range(1, 17):
            cut = float(f"{middle:.{digits}g}")
            place = np.searchsorted(cuts, cut, "right") - 1
            # A row at the cut must not change sides with the type that it is stored in.
            safe = is_exact(cut) or not np.isclose(cuts, cut, rtol=1e-6, atol=0).any()
            if (
                place >= 0
                and safe
                and objective[place] >= objective[at] - ROUNDING_COST * self.cost
            ):
                return cut
        return float(cuts[at])


def _leaf(scores: np.ndarray) -> Leaf:
    return Leaf(int(scores.sum(0).argmax()))
