"""A few questions about a log's own columns as a policy."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from jaxoffpac.logs.data.encoder import UNSEEN
from jaxoffpac.logs.data.log import Schema, States, Storage
from jaxoffpac.logs.policies.policy import Architecture, Policy
from jaxoffpac.logs.policies.portable.trees import Tree, tree_from_json
from jaxoffpac.logs.policies.sql import case_expression
from jaxoffpac.logs.policies.wording import in_words
from jaxoffpac.logs.reading.features import read_features
from jaxoffpac.logs.reading.table import Table


@dataclasses.dataclass(frozen=True, eq=False)
class TreePolicy(Policy):
    """Its features are the log's, and then the state's columns. It reads those that it asks of."""

    tree: Tree = dataclasses.field(repr=False)
    headers: tuple[str, ...] = dataclasses.field(repr=False)
    """The features' names as the source spells them, which a database insists on."""
    storage: tuple[Storage, ...] = dataclasses.field(default=(), repr=False)
    """The features' types in the source. Without them, each is read as if it were text."""

    @classmethod
    def restore(cls, schema: Schema, architecture: Architecture, _: Mapping) -> Self:
        """The inverse of `parameters`."""
        tree, headers = architecture.get("tree", {}), architecture.get("headers", ())
        policy = cls(
            schema, tree_from_json(tree), tuple(headers), tuple(architecture.get("storage", ()))
        )
        policy.texts()  # It fails on a question or an action that the schema lacks.
        return policy

    def parameters(self) -> tuple[Architecture, dict[str, np.ndarray]]:
        tree, headers, storage = self.tree.to_json(), list(self.headers), list(self.storage)
        return {"kind": "tree", "tree": tree, "headers": headers, "storage": storage}, {}

    def texts(self) -> dict[str, str]:
        storage = self.storage or ("text",) * len(self.headers)
        sql = case_expression(self.tree, self.schema, self.headers, storage)
        return {"rules.txt": f"{self}\n", "policy.sql": f"{sql}\n"}

    def __str__(self) -> str:
        return in_words(self.tree, self.schema)

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(self.schema.features[place] for place in self._asked)

    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        """The tree itself asks what is allowed."""
        assert states.features is not None
        actions = self.tree.actions(states.features)
        return 1.0 * (actions[:, None] == np.arange(len(self.schema.actions)))

    @property
    def _asked(self) -> list[int]:
        return sorted({question.column for question in self.tree.questions()})

    def _states_in(self, table: Table) -> States:
        features = np.full((table.rows, len(self.schema.features)), np.nan)
        features[:, self._asked] = read_features(table, self.schema, self.needed)
        return States(None, features)

    def _unfamiliar(self, states: States) -> np.ndarray:
        assert states.features is not None
        labelled = {labels.columns[0] for labels in self.schema.categories}
        places = [place for place in self._asked if self.schema.features[place] in labelled]
        return (states.features[:, places] == UNSEEN).any(1)
