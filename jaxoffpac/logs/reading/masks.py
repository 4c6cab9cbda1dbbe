"""Giving a log its action masks, and the features that they depend on."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data import tree_edits
from jaxoffpac.logs.data.log import Log, States
from jaxoffpac.logs.data.restriction import (
    ALLOWED,
    BARRED,
    allowed_in,
    distinct_masks,
    restriction_of,
)
from jaxoffpac.logs.predict import Restriction, Schema
from jaxoffpac.logs.reading.features import find_features, read_features
from jaxoffpac.logs.reading.table import Table


class NoActionError(InputError):
    """Some of a log's `rows` are allowed none of its actions."""

    rows: np.ndarray

    @classmethod
    def at(cls, log: Log, rows: np.ndarray, name: str) -> Self:
        assert log.rows is not None
        where, stages = f"row {log.rows[rows[0]] + 1}", log.schema.stages
        where += f", for '{stages[int(log.stage_numbers[rows[0]])].action}'" if stages else ""
        error = cls(f"In {where}, {name} permits none of the log's actions.")
        error.rows = rows
        return error


def masked(log: Log, found: Sequence[Restriction], name: str = "allowed") -> Log:
    """With one restriction for each stage, or else a single one for all states."""
    if log.schema.stages:
        allowed, found = np.zeros((len(log), len(log.schema.actions)), bool), list(found)
        for number, rows in enumerate(log.rows_by_stage()):
            found[number] = own = _at_stage(found[number], log, number, log.actions[rows])
            allowed[rows] = _checked(own, log, log.states[rows], name, rows)
        return with_masks(log, allowed, found)
    parts = [log.states, log.next_states, *filter(None, [log.fixed_starts])]
    if log.schema.features:
        _checked(found[0], log, log.states, name, np.arange(len(log)))
        masks, places = distinct_masks(
            np.vstack([allowed_in(found[0], log, each) for each in parts])
        )
        pieces = np.split(places, np.cumsum([*map(len, parts)])[:-1])
    else:
        masks = _checked(found[0], log, States(np.arange(len(log.schema.states))), name, None)
        pieces = [each.codes for each in parts]
    now, ahead, *starts = (
        dataclasses.replace(a, masks=b) for a, b in zip(parts, pieces, strict=True)
    )
    return dataclasses.replace(
        log,
        allowed=masks,
        restrictions=tuple(found),
        states=now,
        next_states=ahead,
        fixed_starts=starts[0] if starts else None,
    )


def with_masks(log: Log, allowed: np.ndarray, found: Sequence[Restriction]) -> Log:
    """From each row's own mask. A next state that has no row keeps that of the row before."""
    masks, places = distinct_masks(allowed)
    starts = log.fixed_starts
    return dataclasses.replace(
        log,
        allowed=masks,
        restrictions=tuple(found),
        states=dataclasses.replace(log.states, masks=places),
        next_states=dataclasses.replace(log.next_states, masks=places[_following(log)]),
        fixed_starts=starts and dataclasses.replace(starts, masks=places[_starting(log)]),
    )


def with_columns(log: Log, source: Table, names: Sequence[str]) -> Log:
    """What limits the actions has influenced them, so it must be adjusted for."""
    if not names:
        return log
    if log.schema.stages:
        raise InputError(
            f"--allowed depends on the column '{names[0]}'. Name it with --stages, at the stage "
            "before which it becomes known."
        )
    assert log.rows is not None
    assert log.next_rows is not None
    schema = find_features(source, names)
    values = read_features(source, schema)
    now, ahead = (
        values[np.searchsorted(source.positions, rows)]
        for rows in (log.rows, np.where(log.next_rows >= 0, log.next_rows, log.rows))
    )
    reading = log.reading | {
        "columns": log.reading["columns"] | {"features": (*log.schema.features, *names)},
        "ignored_columns": [name for name in log.reading["ignored_columns"] if name not in names],
    }
    reading["assumptions"].append(
        f"Taken as features, since --allowed depends on them: {', '.join(names)}."
    )
    return with_features(dataclasses.replace(log, reading=reading), schema, now, ahead)


def with_features(log: Log, added: Schema, now: np.ndarray, ahead: np.ndarray | None = None) -> Log:
    def joined(states: States, values: np.ndarray) -> States:
        features = values if states.features is None else np.hstack([states.features, values])
        return dataclasses.replace(states, features=features)

    own, starts = log.schema, log.fixed_starts
    schema = dataclasses.replace(
        own,
        features=own.features + added.features,
        categories=own.categories + added.categories,
        dates=own.dates + added.dates,
    )
    return dataclasses.replace(
        log,
        schema=schema,
        states=joined(log.states, now),
        next_states=joined(log.next_states, now[_following(log)] if ahead is None else ahead),
        fixed_starts=starts and joined(starts, now[_starting(log)]),
    )


def unrestricted(log: Log) -> Restriction:
    return restriction_of(log.schema, [ALLOWED] * len(log.schema.actions))


def named_in(log: Log) -> list[str]:
    return [*dict.fromkeys([*log.schema.features, *log.schema.states.columns])]


def unnamed_in(log: Log) -> list[str]:
    """The other columns that may describe a row."""
    others = *log.reading["ignored_columns"], *log.reading["columns"].get("time", ())
    return [name for name in others if name not in named_in(log)]


def _at_stage(found: Restriction, log: Log, number: int, taken: np.ndarray) -> Restriction:
    """A stage offers only the actions that someone took there."""
    trees = [tree if code in taken else BARRED for code, tree in enumerate(found.trees)]
    if (name := log.schema.features[0]) in found.schema.features:
        trees = [tree_edits.given(t, found.schema.features.index(name), number + 1) for t in trees]
    later = log.schema.features[log.schema.stages[number].history :]
    for place, name in enumerate(found.schema.features):
        if name in later:
            labels = found.schema.categories_of(name)
            gap = np.nan if labels is None else labels.find([""])[0]
            trees = [tree_edits.given(tree, place, gap) for tree in trees]
    return restriction_of(found.schema, trees)


def _checked(
    found: Restriction, log: Log, states: States, name: str, rows: np.ndarray | None
) -> np.ndarray:
    """(N, A), with an action in every state."""
    allowed = allowed_in(found, log, states, or_all=False)
    if not (stuck := ~allowed.any(1)).any():
        return allowed
    if rows is not None:
        raise NoActionError.at(log, rows[stuck], name)
    state = log.schema.states.name(int(stuck.argmax()))
    raise InputError(f"In state '{state}', {name} permits none of the log's actions.")


def _following(log: Log) -> np.ndarray:
    return np.arange(len(log)) + (np.diff(log.episodes, append=-1) == 0)


def _starting(log: Log) -> np.ndarray:
    """The rows whose states are the fixed starts."""
    if log.reading["given_starts"]:
        raise InputError(
            "With --starts or --start-states, --allowed may only depend on the columns of --state "
            "and --features, by thresholds and labels."
        )
    return np.arange(len(log))
