"""A log's state and feature columns."""

from collections.abc import Sequence

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.encoder import UNSEEN, Column
from jaxoffpac.logs.data.labels import Labels
from jaxoffpac.logs.data.log import Schema, States


def feature_columns(schema: Schema, states: States) -> list[Column]:
    if states.features is None:
        return []
    labels = {each.columns[0]: each for each in schema.categories}
    named = zip(schema.features, states.features.T, strict=True)
    return [Column(name, each, labels.get(name), schema.date_form(name)) for name, each in named]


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


def rule_columns(schema: Schema, states: States) -> list[Column]:
    """`named_columns`, with a state's labels as numbers if all are, so that a range has a name."""
    return [*feature_columns(schema, states), *map(_in_order, state_columns(schema, states))]


def schema_of(columns: Sequence[Column], actions: Labels) -> Schema:
    """For a policy that has `columns` as its features."""
    names, labels = tuple(each.name for each in columns), (each.labels for each in columns)
    dates = tuple((each.name, each.date_form) for each in columns if each.date_form)
    return Schema(Labels((), ()), actions, names, tuple(filter(None, labels)), dates=dates)


def recoded(
    own: Schema, schema: Schema, states: States, needed: Sequence[str] | None = None
) -> np.ndarray:
    """(N, k): a policy's `own` features, in its codes, from states in a log's `schema`.

    Any that is not `needed` is NaN.
    """
    present = {column.name: column for column in named_columns(schema, states)}
    features = np.full((len(states), len(own.features)), np.nan)
    for name, values in zip(own.features, features.T, strict=True):
        if needed is not None and name not in needed:
            continue
        if name not in present:
            raise InputError(f"The policy needs the column '{name}'. Name it with --features.")
        column, labels = present[name], own.categories_of(name)
        if form := own.date_form(name):
            column = column._replace(date_form=column.date_form or form)
        values[:] = column.numbers() if labels is None else column.codes_in(labels)
        if column.labels is not None and np.isnan(values).all():
            raise InputError(f"The policy needs numbers in the column '{name}', which holds text.")
    return features


def stacked(columns: Sequence[Column], rows: int) -> np.ndarray:
    """(rows, k)."""
    return np.column_stack([np.empty((rows, 0)), *(column.values for column in columns)])


def crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each distinct pair of codes as a group."""
    keys = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.unique(keys, return_inverse=True)[1]


def _in_order(column: Column) -> Column:
    labels = column.labels or ()
    spelled = column._replace(values=np.arange(len(labels))).numbers()
    is_ordered = len(np.unique(spelled)) == len(labels) > 2 and np.isfinite(spelled).all()
    return Column(column.name, column.numbers()) if is_ordered else column
