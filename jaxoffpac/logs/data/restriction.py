"""Which actions are allowed where, in a form that a saved policy and its SQL can keep to."""

from collections.abc import Sequence

import numpy as np

from jaxoffpac.logs.data import tree_edits
from jaxoffpac.logs.data.columns import Column, LogRows, flag_name, stacked
from jaxoffpac.logs.data.log import Log, States
from jaxoffpac.logs.predict import (
    Labels,
    Leaf,
    Question,
    Restriction,
    Schema,
    Split,
    Tree,
    allowed_by,
)

BARRED, ALLOWED = Leaf(0), Leaf(1)


def restriction_of(schema: Schema, trees: Sequence[Tree], flagged: bool = False) -> Restriction:
    """Over just those of the schema's features that the trees ask about."""
    asked = sorted({question.column for tree in trees for question in tree.questions()})
    places = {column: place for place, column in enumerate(asked)}
    own = schema.only([schema.features[column] for column in asked])
    return Restriction(own, tuple(tree_edits.renumbered(tree, places) for tree in trees), flagged)


def restriction_by_flags(actions: Labels, offered: np.ndarray) -> Restriction:
    """Each of the `offered` actions is allowed where its flag is set."""
    names = tuple(flag_name(actions, code) for code in range(len(actions)))
    trees = [
        Split(Question(code, "in", (1.0,)), ALLOWED, BARRED) if is_offered else BARRED
        for code, is_offered in enumerate(offered)
    ]
    return restriction_of(Schema(Labels((), ()), actions, names), trees, flagged=True)


def limiting_columns(restriction: Restriction, log: Log, states: States) -> list[Column]:
    """Those that it asks about, for states that are coded as in `log`."""
    return LogRows(log, states, restriction).columns(restriction.schema)


def allowed_in(
    restriction: Restriction, log: Log, states: States, or_all: bool = True
) -> np.ndarray:
    """(N, A). `or_all` allows every action in a state that would have none."""
    features = stacked(limiting_columns(restriction, log, states), len(states))
    return allowed_by(restriction.trees, features, or_all)


def distinct_masks(allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of (N, A) booleans, and each row's place among them."""
    packed = np.ascontiguousarray(np.packbits(allowed, 1))
    _, first, places = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
    return allowed[first], places.astype(np.int32)
