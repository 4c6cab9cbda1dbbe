"""Building decision trees from the cells of a column, and joining them."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jaxoffpac.logs.predict import Leaf, Question, Split, Tree

Possible = Mapping[int, np.ndarray]
"""For each column, a value from every cell that the answers so far leave open."""
OPPOSITE = {"<=": ">", "<": ">="}
LONGEST_CHAIN = 8


def among(column: int, branches: Mapping[float | None, Tree], other: Tree) -> Tree:
    """The tree that leads each value to its branch. `None` is a number's gap."""
    values: dict[Tree, list[float]] = collections.defaultdict(list)
    for value, branch in branches.items():
        if value is not None and branch != other:
            values[branch].append(float(value))

    def chain(groups: Sequence[Tree], rest: Tree) -> Tree:
        if not groups:
            return rest
        count = 1 if len(groups) <= LONGEST_CHAIN else len(groups) // 2
        question = Question(
            column, "in", tuple(sorted(v for g in groups[:count] for v in values[g]))
        )
        return Split(question, chain(groups[1:count], groups[0]), chain(groups[count:], rest))

    return chain([*values], _split(Question(column, "known"), other, branches.get(None, other)))


def ranges(column: int, cuts: Sequence[Question], branches: Sequence[Tree], gap: Tree) -> Tree:
    """The tree that leads each range between rising `cuts`, `<` or `<=`, to its branch."""
    branches, points = list(branches), {}
    for place in range(1, len(cuts)):
        is_point = cuts[place - 1].values == cuts[place].values
        if is_point and branches[place - 1] == branches[place + 1]:
            points[cuts[place].values[0]], branches[place] = branches[place], branches[place - 1]
    edges = [place for place in range(len(cuts)) if branches[place] != branches[place + 1]]
    # A gap answers no, so it ends with the last branch of the chain.
    if gap == branches[0]:
        tree = gap
        for place in edges:
            above = cuts[place]._replace(kind=OPPOSITE[cuts[place].kind])
            tree = Split(above, branches[place + 1], tree)
        return among(column, points, tree)
    tree = branches[-1]
    for place in reversed(edges):
        tree = Split(cuts[place], branches[place], tree)
    tree = tree if gap == branches[-1] else Split(Question(column, "known"), tree, gap)
    return among(column, points, tree)


def renumbered(tree: Tree, places: Mapping[int, int] | Sequence[int]) -> Tree:
    """The same tree, for columns that have moved to `places`."""
    if isinstance(tree, Leaf):
        return tree
    question = tree.question._replace(column=places[tree.question.column])
    return Split(question, renumbered(tree.yes, places), renumbered(tree.no, places))


def given(tree: Tree, column: int, value: float) -> Tree:
    """The tree for rows in which a column is known to hold `value`."""
    return _grafted(tree, {**_cells([tree]), column: np.array([value])}, lambda leaf, _: leaf)


def first_allowed(tree: Tree, rankings: Sequence[Sequence[int]], allowed: Sequence[Tree]) -> Tree:
    """From a tree whose leaves number `rankings`, one that takes their first allowed action.

    Args:
        allowed: For each action, a tree that gives 1 where it is allowed and 0 elsewhere.
    """

    def choose(ranking: Sequence[int], place: int, possible: Possible) -> Tree:
        if place == len(ranking):
            return Leaf(ranking[0])
        action = Leaf(ranking[place])
        return _grafted(
            allowed[action.action],
            possible,
            lambda leaf, left: action if leaf.action else choose(ranking, place + 1, left),
        )

    def after(limits: Sequence[Tree], possible: Possible) -> Tree:
        if limits:
            return _grafted(limits[0], possible, lambda _, left: after(limits[1:], left))
        return _grafted(tree, possible, lambda leaf, left: choose(rankings[leaf.action], 0, left))

    # It may be shorter to ask what is allowed at the root than at each leaf.
    cells, limits = _cells([tree, *allowed]), [each for each in allowed if any(each.questions())]
    orders = [[], limits] if sum(map(_size, limits)) <= LONGEST_CHAIN else [[]]
    return min((after(each, cells) for each in orders), key=_size)


def _size(tree: Tree) -> int:
    return len([*tree.questions()])


def _grafted(tree: Tree, possible: Possible, graft: Callable[[Leaf, Possible], Tree]) -> Tree:
    """With a `graft` in place of each leaf, and without the questions that are already answered."""
    if isinstance(tree, Leaf):
        return graft(tree, possible)
    column, values = tree.question.column, possible[tree.question.column]
    answers = tree.question._replace(column=0).answers(values[:, None])
    sides = [
        _grafted(branch, {**possible, column: values[rows]}, graft)
        for branch, rows in ((tree.yes, answers), (tree.no, ~answers))
        if rows.any()
    ]
    return _split(tree.question, sides[0], sides[-1])


def _cells(trees: Iterable[Tree]) -> Possible:
    values = collections.defaultdict(set)
    for question in (question for tree in trees for question in tree.questions()):
        values[question.column] |= {0.0, *question.values}
    named = ((column, np.array([*each], float)) for column, each in values.items())
    return {
        column: np.r_[each, np.nextafter(each, np.inf), np.nextafter(each, -np.inf), np.nan]
        for column, each in named
    }


def _split(question: Question, yes: Tree, no: Tree) -> Tree:
    """Without a question that makes no difference."""
    if isinstance(no, Split) and no.no == yes:
        # Values that the next question does not list come to the same branch through it.
        lists_values = no.question[:2] == question[:2] == (question.column, "in")
        if lists_values and set(question.values).isdisjoint(no.question.values):
            return no
    return yes if yes == no else Split(question, yes, no)
