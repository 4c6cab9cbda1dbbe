"""Which actions are allowed where, in a form that a saved policy and its SQL can keep to."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data import tree_edits
from jaxoffpac.logs.data.columns import recoded
from jaxoffpac.logs.data.encoder import Column
from jaxoffpac.logs.data.labels import Labels
from jaxoffpac.logs.data.log import Log, Schema, States
from jaxoffpac.logs.policies.portable.trees import (
    Leaf,
    Question,
    Split,
    Tree,
    allowed_by,
    tree_from_json,
)
from jaxoffpac.logs.reading.columns import named
from jaxoffpac.logs.reading.features import read_features
from jaxoffpac.logs.reading.table import Table

if TYPE_CHECKING:
    import pandas as pd

BARRED, ALLOWED = Leaf(0), Leaf(1)


@dataclasses.dataclass(frozen=True)
class Restriction:
    schema: Schema
    """Its features are the columns that the trees ask about."""
    trees: tuple[Tree, ...]
    """For each action: 1 where it is allowed, and else 0."""
    flagged: bool = False
    """Whether the rows must say what is allowed, in a column of flags for each action."""
    function: "Callable[[pd.DataFrame], np.ndarray] | None" = None
    """What gives those flags, (N, A), for as long as the user's function is at hand."""

    @classmethod
    def of(cls, schema: Schema, trees: Sequence[Tree], flagged: bool = False) -> Self:
        """Over just those of the schema's features that the trees ask about."""
        asked = sorted({question.column for tree in trees for question in tree.questions()})
        places = {column: place for place, column in enumerate(asked)}
        own = schema.only([schema.features[column] for column in asked])
        return cls(own, tuple(tree_edits.renumbered(tree, places) for tree in trees), flagged)

    @classmethod
    def by_flags(cls, actions: Labels, fixed: Sequence[Tree | None]) -> Self:
        """Each action is allowed where its flag is set, unless it has a `fixed` tree."""
        names = tuple(flag_name(actions, code) for code in range(len(actions)))
        trees = [
            tree or Split(Question(code, "in", (1.0,)), ALLOWED, BARRED)
            for code, tree in enumerate(fixed)
        ]
        return cls.of(Schema(Labels((), ()), actions, names), trees, flagged=True)

    @classmethod
    def from_json(cls, saved: Mapping) -> Self:
        schema, trees = Schema.from_json(saved["schema"]), [*map(tree_from_json, saved["trees"])]
        if len(trees) != len(schema.actions):
            raise ValueError("'allowed' needs a tree for each action.")
        return cls.of(schema, trees, bool(saved["flagged"]))

    def to_json(self) -> dict:
        trees = [tree.to_json() for tree in self.trees]
        return {"schema": dataclasses.asdict(self.schema), "trees": trees, "flagged": self.flagged}

    def completed(self, table: Table) -> Table:
        """With the flags, if the table lacks them."""
        lacking = [name for name in self.schema.features if self.flagged and name not in table]
        if lacking and self.function is None:
            raise InputError(
                f"This policy keeps to an allowed= function that could not be saved with it. Add "
                f"the column '{lacking[0]}' to {table.name}: true where that action is allowed."
            )
        if not lacking or self.function is None:
            return table
        frame = table.frame()
        return Table(frame.assign(**self._flags(self.function(frame))))

    def in_table(self, table: Table, states: Labels | None = None) -> np.ndarray:
        """(N, A). The one column of some `states` may go by its default name."""
        names = {}
        if states is not None:
            names = dict(zip(states.columns, named(table, states, "state"), strict=True))
        headers = [names.get(name, name) for name in self.schema.features]
        return allowed_by(self.trees, read_features(table, self.schema, columns=headers))

    def in_log(self, log: Log, states: States) -> np.ndarray:
        """(N, A), for states that are coded as in `log`."""
        return allowed_by(self.trees, self.features(log, states))

    def columns(self, log: Log, states: States) -> list[Column]:
        schema, features = self.schema, self.features(log, states).T
        return [
            Column(name, values, schema.categories_of(name), schema.date_form(name))
            for name, values in zip(schema.features, features, strict=True)
        ]

    def features(self, log: Log, states: States) -> np.ndarray:
        if not self.flagged or log.allowed is None:
            return recoded(self.schema, log.schema, states)
        allowed = np.pad(log.allowed_at(states), ((0, 0), (0, 1)))
        flags = self._flags(allowed[:, log.schema.actions.find(self.schema.actions.texts)])
        return np.column_stack([np.empty((len(states), 0)), *flags.values()])

    def _flags(self, allowed: np.ndarray) -> dict[str, np.ndarray]:
        names = (flag_name(self.schema.actions, code) for code in range(allowed.shape[1]))
        pairs = zip(names, allowed.T, strict=True)
        return {name: flags for name, flags in pairs if name in self.schema.features}


def flag_name(actions: Labels, code: int) -> str:
    """Names match whatever their punctuation, so that of -1 or 0.5 is spelt out."""
    label = actions.name(code).removesuffix(".0")
    return "allowed_" + ("minus" + label[1:] if label[:1] == "-" else label).replace(".", "point")


def distinct_masks(allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of (N, A) booleans, and each row's place among them."""
    packed = np.ascontiguousarray(np.packbits(allowed, 1))
    _, first, places = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
    return allowed[first], places.astype(np.int32)
