"""A decision tree over columns of numbers, in which a gap is NaN and a category is its code."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

COMPARISONS = {"<=": np.less_equal, ">": np.greater, "<": np.less, ">=": np.greater_equal}


class Question(NamedTuple):
    """A gap, and a category that it does not list, always answer no."""

    column: int
    kind: Literal["<=", ">", "<", ">=", "in", "known"]
    values: Sequence[float] = ()

    def answers(self, features: np.ndarray) -> np.ndarray:
        cells = features[:, self.column]
        if self.kind == "known":
            return ~np.isnan(cells)
        if self.kind == "in":
            return np.isin(cells, self.values)
        return COMPARISONS[self.kind](cells, self.values[0])


class Leaf(NamedTuple):
    action: int

    def actions(self, features: np.ndarray) -> np.ndarray:
        return np.full(len(features), self.action)

    def questions(self) -> Iterator[Question]:
        return iter(())

    def to_json(self) -> dict:
        return {"action": self.action}


class Split(NamedTuple):
    question: Question
    yes: "Leaf | Split"
    no: "Leaf | Split"

    def actions(self, features: np.ndarray) -> np.ndarray:
        answers, actions = self.question.answers(features), np.empty(len(features), int)
        for branch, rows in (self.yes, answers), (self.no, ~answers):
            if rows.any():
                actions[rows] = branch.actions(features[rows])
        return actions

    def questions(self) -> Iterator[Question]:
        return iter((self.question, *self.yes.questions(), *self.no.questions()))

    def to_json(self) -> dict:
        return self.question._asdict() | {"yes": self.yes.to_json(), "no": self.no.to_json()}


Tree = Leaf | Split


def allowed_by(trees: Sequence[Tree], features: np.ndarray, or_all: bool = True) -> np.ndarray:
    """(N, A): where each action's tree gives 1; `or_all` the actions, in a row where none does."""
    allowed = np.column_stack([tree.actions(features) == 1 for tree in trees])
    return allowed | (or_all & ~allowed.any(1, keepdims=True))


def tree_from_json(node: Mapping) -> Tree:
    if "action" in node:
        return Leaf(int(node["action"]))
    question = Question(int(node["column"]), node["kind"], tuple(map(float, node["values"])))
    return Split(question, tree_from_json(node["yes"]), tree_from_json(node["no"]))
