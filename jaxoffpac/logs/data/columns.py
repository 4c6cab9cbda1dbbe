"""A log's state and feature columns."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import Log, States
from jaxoffpac.logs.predict import (
    NUMBER,
    NUMBER_WORDS,
    UNSEEN,
    Labels,
    Restriction,
    Schema,
    in_days,
)


class Column(NamedTuple):
    """Numbers with NaN for a gap, or codes among `labels`."""

    name: str
    values: np.ndarray
    labels: Labels | None = None
    date_form: str | None = None
    """If the numbers are dates or times, how they were written: see `in_days`."""

    def numbers(self) -> np.ndarray:
        """The values, or what their labels spell; NaN where that is no number."""
        if self.labels is None:
            return self.values
        spelled = [
            in_days(text, self.date_form) if self.date_form else _number(text)
            for (text,) in self.labels.texts
        ]
        return np.array([*spelled, np.nan])[self.values.astype(int)]

    def spelt_as(self, texts: Sequence[str]) -> list[str]:
        """Each value as text. A number that one of `texts` spells, as "yes" does 1, takes that."""
        if self.labels is not None:
            return [self.labels.texts[code][0] for code in self.values.astype(int)]
        if self.date_form:
            numbers = np.array([in_days(text, self.date_form) for text in texts])
        else:
            numbers = np.array([NUMBER_WORDS.get(text.lower(), _number(text)) for text in texts])
        # A column in single precision has digits that its labels lack.
        rounded = zip(numbers.astype(np.float32).tolist(), texts, strict=True)
        known = dict(rounded) | dict(zip(numbers.tolist(), texts, strict=True))
        return ["" if np.isnan(x) else known.get(x, str(x)) for x in self.values.tolist()]

    def codes_in(self, labels: Labels) -> np.ndarray:
        """Each value's code among other labels."""
        if self.labels is not None:
            return np.append(labels.find(self.labels.texts), UNSEEN)[self.values.astype(int)]
        distinct, places = np.unique(self.values, return_inverse=True)
        if self.date_form:
            days = (in_days(text, self.date_form) for (text,) in labels.texts)
            codes = {day: code for code, day in enumerate(days)}
            found = [codes.get(value, UNSEEN) for value in distinct.tolist()]
            return np.where(np.isnan(distinct), labels.find([""])[0], found)[places]
        return labels.find("" if np.isnan(value) else value for value in distinct)[places]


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


class LogRows:
    """Some of a log's states as the `Rows` that a policy reads, in the policy's own codes."""

    def __init__(self, log: Log, states: States, restriction: Restriction | None = None) -> None:
        """The flags that a `restriction` asks for come from the log's action masks."""
        self.schema, self.states = log.schema, states
        self.flags: dict[str, np.ndarray] = {}
        if restriction and restriction.flagged and log.allowed is not None:
            allowed = np.pad(log.allowed_at(states), ((0, 0), (0, 1)))
            codes = log.schema.actions.find(restriction.schema.actions.texts)
            self.flags = flag_columns(restriction, allowed[:, codes])

    def __len__(self) -> int:
        return len(self.states)

    def __contains__(self, column: str) -> bool:
        return True  # So a policy asks for all its columns, and learns which one is not named.

    def codes(self, labels: Labels, columns: Sequence[str]) -> np.ndarray:
        return labels.find(self.schema.states.texts)[self.states.discrete()]

    def feature(self, schema: Schema, name: str, column: str) -> np.ndarray:
        if column in self.flags:
            return self.flags[column]
        if column not in self._columns:
            raise InputError(f"The policy needs the column '{name}'. Name it with --features.")
        found, labels = self._columns[column], schema.categories_of(name)
        found = found._replace(date_form=found.date_form or schema.date_form(name))
        values = found.numbers() if labels is None else found.codes_in(labels)
        if found.labels is not None and np.isnan(values).all():
            raise InputError(f"The policy needs numbers in the column '{name}', which holds text.")
        return values

    def columns(self, schema: Schema) -> list[Column]:
        """All the features of another `schema`."""
        features = np.empty((len(self), len(schema.features)))
        for name, values in zip(schema.features, features.T, strict=True):
            values[:] = self.feature(schema, name, name)
        return feature_columns(schema, States(None, features))

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        return {column.name: column for column in named_columns(self.schema, self.states)}


def flag_name(actions: Labels, code: int) -> str:
    """Names match whatever their punctuation, so that of -1 or 0.5 is spelt out."""
    label = actions.name(code).removesuffix(".0")
    return "allowed_" + ("minus" + label[1:] if label[:1] == "-" else label).replace(".", "point")


def flag_columns(restriction: Restriction, allowed: np.ndarray) -> dict[str, np.ndarray]:
    """Those columns of (N, A) `allowed` that a flagged restriction reads, by name."""
    schema = restriction.schema
    named = ((flag_name(schema.actions, code), flags) for code, flags in enumerate(allowed.T))
    return {name: flags for name, flags in named if name in schema.features}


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


def _number(text: str) -> float:
    return float(text) if NUMBER.fullmatch(text) else np.nan
