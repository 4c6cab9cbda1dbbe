"""A log's state and feature columns."""

import numpy as np

from jaxoffpac.logs.codings import UNSEEN, Column
from jaxoffpac.logs.labels import Labels
from jaxoffpac.logs.log import Schema, States


def feature_columns(schema: Schema, states: States) -> list[Column]:
    if states.features is None:
        return []
    labels = {each.columns[0]: each for each in schema.categories}
    named = zip(schema.features, states.features.T, strict=True)
    return [Column(name, values, labels.get(name)) for name, values in named]


def state_columns(schema: Schema, states: States) -> list[Column]:
    """The columns that together form the discrete state, unless they are features too."""
    columns = []
    for place, name in enumerate(schema.states.columns):
        if name not in schema.features:
            texts = [(label[place],) for label in schema.states.texts]
            labels = Labels.of([name], texts)
            codes = np.append(labels.find(texts), UNSEEN)[states.discrete()]
            columns.append(Column(name, codes, labels))
    return columns


def named_columns(schema: Schema, states: States) -> list[Column]:
    return feature_columns(schema, states) + state_columns(schema, states)


def crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each distinct pair of codes as a group."""
    keys = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.unique(keys, return_inverse=True)[1]
