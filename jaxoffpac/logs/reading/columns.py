"""The states, actions and masks in a table's columns."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxoffpac.checks import is_many
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import States
from jaxoffpac.logs.predict import GAP_WORDS, Label, Labels, Schema, combined
from jaxoffpac.logs.reading.features import find_features, read_features
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.limits import MAX_ACTIONS, MAX_STATES
from jaxoffpac.logs.reading.roles import Roles
from jaxoffpac.logs.reading.table import Table

STATE_HINT = " Is it an identifier, or a measurement? Give measurements with --features."
ACTION_HINT = " Is it an identifier? If it is a quantity, add --continuous-actions."


class LoggedStates(NamedTuple):
    schema: Schema
    """Without actions."""
    now: States
    ahead: States | None
    """None unless the next states have columns."""
    known: np.ndarray
    """The rows in which those columns hold a state."""


def read_states(table: Table, roles: Roles, terminated: np.ndarray) -> LoggedStates:
    labels, known = Labels((), ()), np.zeros(table.rows, bool)
    codes = next_codes = features = next_features = None
    has_next = bool(roles.next_state or not roles.state) and bool(
        roles.next_features if roles.features else roles.next_state
    )
    if roles.state or not roles.features:
        _refuse_missing_numbers(table, roles.state)
        labels, codes = read_labels(table, roles.state, MAX_STATES, STATE_HINT, empty_is_label=True)
        if roles.next_state:
            logged = labels
            labels, next_codes = _read_next_states(table, roles, logged, terminated)
            codes, known = labels.find(logged.texts)[codes], (next_codes >= 0) & has_next
    if has_next and roles.features and not roles.state:
        known = ~_all_gaps(table, roles.next_features)
    elif has_next and roles.features and not _all_gaps(table, roles.features).any():
        known &= ~_all_gaps(table, roles.next_features)
    schema = find_features(table, roles.features, roles.next_features, known & ~terminated)
    if roles.features:
        features = read_features(table, schema)
        if has_next:
            next_features = read_features(table, schema, columns=roles.next_features)
    ahead = States(next_codes, next_features) if has_next else None
    schema = dataclasses.replace(schema, states=labels)
    return LoggedStates(schema, States(codes, features), ahead, known)


def read_actions(table: Table, roles: Roles) -> tuple[Labels, np.ndarray]:
    """Discrete actions of several columns are their combinations."""
    if roles.continuous_actions:
        return Labels(roles.action, ()), read_numbers(table, roles.action)
    labels, codes = read_labels(table, roles.action, MAX_ACTIONS, ACTION_HINT)
    if len(roles.action) > 1:
        joined = tuple((combined(texts),) for texts in labels.texts)
        return Labels(("action",), joined), codes
    return labels, codes


def read_labels(
    table: Table, columns: Sequence[str], limit: int, hint: str = "", empty_is_label: bool = False
) -> tuple[Labels, np.ndarray]:
    """The distinct labels of `columns`, and each row's code."""
    codes, texts = table.labels(columns, limit, hint, empty_is_label)
    table.check_filled(columns, codes)
    labels = Labels.of(columns, texts)
    return labels, labels.find(texts)[codes]


def read_numbers(table: Table, columns: Sequence[str], fill: float | None = None) -> np.ndarray:
    return np.column_stack([table.numbers(column, fill) for column in columns])


def named(table: Table, labels: Labels, default: str) -> Sequence[str]:
    """The columns of `labels` in another table, where a single one may go by its default name."""
    if len(labels.columns) == 1 and labels.columns[0] not in table:
        return (default,) if default in table else labels.columns
    return labels.columns


def look_up(table: Table, labels: Labels, default: str) -> np.ndarray:
    """Each row's code among `labels`, or -1."""
    columns = named(table, labels, default)
    codes, texts = table.labels(columns, empty_is_label=default == "state")
    table.check_filled(columns, codes)
    return labels.find(texts)[codes]


def states_in(table: Table, schema: Schema) -> States:
    """The states of another table with the log's columns; code -1 where the log lacks one."""
    return States(
        look_up(table, schema.states, "state") if schema.states.texts else None,
        read_features(table, schema) if schema.features else None,
    )


def read_starts(layout: Layout, schema: Schema) -> States | None:
    """The start states that the user gave, if any."""
    if layout.starts is not None:
        table = Table(layout.starts, **layout.of_side_tables()).filled()
        starts = states_in(table, schema)
        if starts.codes is not None and (unknown := starts.codes < 0).any():
            row = table.positions[unknown.argmax()] + 1
            raise InputError(f"The state in row {row} of --starts is not logged.")
        return starts
    if not len(given := layout.start_states):
        return None
    if schema.features:
        raise InputError("Start states with features need a table: give it with --starts.")
    joined = len(schema.states.columns) > 1
    codes = schema.states.find(str(s).split(",") if joined and not is_many(s) else s for s in given)
    if (codes < 0).any():
        raise InputError(f"The start state '{given[codes.argmin()]}' is not in the log.")
    return States(codes)


def refuse_misspellings(table: Table, schema: Schema) -> None:
    """Refuse a state or action that the log has only in another spelling, such as another case."""
    for labels, default in (schema.states, "state"), (schema.actions, "action"):
        refuse_misspelt(table, labels, named(table, labels, default))


def refuse_misspelt(table: Table, labels: Labels, columns: Sequence[str]) -> None:
    codes, texts = table.labels(columns, empty_is_label=True)
    unknown = np.flatnonzero(labels.find(texts) < 0)
    known = {Labels.likeness(each): each for each in labels.texts[::-1] if len(unknown)}
    for code in unknown:
        if (similar := known.get(Labels.likeness(texts[code]))) is not None:
            place = [a == b for a, b in zip(texts[code], similar, strict=True)].index(False)
            complaint = f", but the log has '{similar[place]}'. Spell it as the log does."
            raise table.fault(columns[place], int(np.argmax(codes == code)), complaint)


def _all_gaps(table: Table, columns: Sequence[str]) -> np.ndarray:
    return np.logical_and.reduce([table.gaps(name) for name in columns])


def _refuse_missing_numbers(table: Table, columns: Sequence[str]) -> None:
    """An empty cell is a state among words, but among numbers it is more likely an oversight."""
    for column in columns:
        if (empty := table.among(column)).any() and not table.is_categorical(column):
            is_numeric = (np.isnan(table.rough_numbers(column)) == table.gaps(column)).all()
            if empty.all() or (
                is_numeric and table.among(column, ("yes", "no")).sum() < table.rows
            ):
                hint = ". Fill it in, or give the column with --features, which may have gaps."
                raise table.fault(column, int(empty.argmax()), hint)


def _read_next_states(
    table: Table, roles: Roles, logged: Labels, terminated: np.ndarray
) -> tuple[Labels, np.ndarray]:
    """`logged` with the states that are only entered, and each row's next state or -1."""
    codes, texts = table.labels(roles.next_state, 2 * MAX_STATES, STATE_HINT, empty_is_label=True)
    seen = [set(column) for column in zip(*logged.texts, strict=True)]

    def is_state(label: Label) -> bool:
        """A word such as N/A is none, unless it is also logged as a state."""
        cells = zip(label, seen, strict=True)
        has_gap = any(text.lower() in GAP_WORDS and text not in known for text, known in cells)
        return not has_gap and (any(label) or roles.independent)

    are_states = np.array([*map(is_state, texts)])
    entered = np.flatnonzero(are_states & (np.bincount(codes[~terminated], None, len(texts)) > 0))
    labels = Labels.of(logged.columns, [*logged.texts, *(texts[code] for code in entered)])
    return labels, np.where(are_states, labels.find(texts), np.int32(-1))[codes]
