"""The user's `allowed`, a table or a function, as a log's action masks and its `Restriction`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs import branches
from jaxoffpac.logs.encoding import recoded, rule_columns, schema_of
from jaxoffpac.logs.labels import Labels
from jaxoffpac.logs.log import Log, Schema, States
from jaxoffpac.logs.policies.portable.trees import Tree, allowed_by
from jaxoffpac.logs.reading import columns, probing
from jaxoffpac.logs.reading.answers import answer_for, column_named
from jaxoffpac.logs.reading.features import find_features, read_features
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.stages import NO_DECISION, rows_at_stage
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.logs.restriction import ALLOWED, BARRED, Restriction, distinct_masks

if TYPE_CHECKING:
    import pandas as pd

Function = Callable[["pd.DataFrame"], Any]
UNSAVED = (
    "The allowed= function is no set of thresholds and labels on single columns, so it cannot be "
    "saved. A saved policy and its SQL read its answers from these columns instead: {}."
)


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


def restricted(log: Log, source: Table, layout: Layout) -> Log:
    """The log with its masks. Any column that they depend on becomes a feature."""
    if layout.allowed is None:
        return (
            _masked(log, [_unrestricted(log)] * len(log.schema.stages))
            if log.schema.stages
            else log
        )
    if not log.schema.actions.texts:
        raise InputError("--allowed needs actions that are labels.")
    if callable(layout.allowed):
        return _by_function(log, source, layout.allowed)
    return _by_table(log, source, Table(layout.allowed, **layout.of_side_tables()).filled())


def _by_table(log: Log, source: Table, table: Table) -> Log:
    schema, stages = log.schema, [stage.action for stage in log.schema.stages]
    action = columns.named(table, schema.actions, "action")[0]
    action = next((name for name in [action, *stages[::-1]] if name in table), action)
    table.require([action])
    states = dict(
        zip(schema.states.columns, columns.named(table, schema.states, "state"), strict=True)
    )
    keys = {name: states.get(name, name) for name in (*_named(log), *_unnamed(log))}
    keys = {
        name: own
        for name, own in keys.items()
        if table.place(own) not in (None, table.place(action))
    }
    others = table.unused([action, *keys.values()])
    if others and not (states and set(states) <= set(keys)):
        raise InputError(
            f"Column '{others[0]}' of {table.name} does not describe the log's rows, as "
            f"{', '.join([*_named(log), *_unnamed(log)][:30]):.400} do. Rename or remove it."
        )
    log = _with_columns(log, source, [name for name in keys if name not in _named(log)])
    columns.refuse_misspelt(table, schema.actions, [action])
    own, cells = _keys(log, table, keys)
    listed: list[set[tuple]] = [set() for _ in range(len(schema.actions) + 1)]
    codes = columns.look_up(table, dataclasses.replace(schema.actions, columns=(action,)), "action")
    for code, row in zip(codes.tolist(), cells, strict=True):
        listed[code].add(row)
    every = set(cells)
    if _listing(every).actions(recoded(own, log.schema, log.states)).all():
        raise InputError(f"No state of {table.name} is in the log.")
    found = Restriction.of(own, [_listing(every - each) for each in listed[:-1]])
    by_stage = [
        found if action not in stages or action == name else _unrestricted(log) for name in stages
    ]
    return _masked(log, by_stage or [found], table.name)


def _keys(log: Log, table: Table, keys: dict[str, str]) -> tuple[Schema, list[tuple]]:
    """The key columns as a rule would read them, and the table's rows in their codes."""
    present = {each.name: each for each in rule_columns(log.schema, log.states[np.arange(1)])}
    own, cells = [], []
    for name, header in keys.items():
        column = present[name]
        if column.labels is not None:  # A label that the log lacks may yet be met in use.
            columns.refuse_misspelt(table, column.labels, [header])
            texts = table.labels([header], empty_is_label=True)[1]
            column = column._replace(labels=Labels.of([name], [*column.labels.texts, *texts]))
        own.append(column)
        values = read_features(table, schema_of([column], log.schema.actions), columns=[header])
        cells.append(np.where(np.isnan(values[:, 0]), np.array(None), values[:, 0]).tolist())
    return schema_of(own, log.schema.actions), [*zip(*cells, strict=True)] or [()] * table.rows


def _listing(rows: Iterable[tuple], column: int = 0) -> Tree:
    """The tree that bars just the listed rows."""
    rests = collections.defaultdict(list)
    for row in rows:
        if column == len(row):
            return BARRED
        rests[row[column]].append(row)
    ordered = sorted(rests, key=lambda value: (value is None, value))
    return branches.among(column, {v: _listing(rests[v], column + 1) for v in ordered}, ALLOWED)


def _by_function(log: Log, source: Table, function: Function) -> Log:
    assert log.rows is not None
    frame, stages = source.frame(), log.schema.stages
    index, lines, places = frame.index, log.rows, np.searchsorted(source.positions, log.rows)
    allowed, found = np.zeros((len(log), len(log.schema.actions)), bool), []
    for number, rows in enumerate(log.rows_by_stage()):
        shown = frame.iloc[places[rows]]
        shown = rows_at_stage(shown, log, number) if stages else shown
        wanted = np.isin(np.arange(allowed.shape[1]), log.actions[rows])
        answer = answer_for(function, shown, index, places[rows])
        allowed[rows] = _booleans(answer, log.schema.actions, wanted, lines[rows])
        if (stuck := ~allowed[rows].any(1)).any():
            raise NoActionError.at(log, rows[stuck], "allowed")
        call = functools.partial(_called, function, log.schema.actions, wanted)
        read = probing.columns_read(call, shown, allowed[rows])
        _refuse_outcomes(log, source, read)
        log = _with_columns(
            log, source, [n for n in read if source.place(n) in {*map(source.place, _unnamed(log))}]
        )
        known = rule_columns(log.schema, log.states[rows])
        known = known[1 : stages[number].history] if stages else known
        known = {
            header: each for each in known if (header := column_named(shown, each.name)) in read
        }
        trees = probing.as_trees(call, shown, known, allowed[rows])
        own = trees and Restriction.of(schema_of([*known.values()], log.schema.actions), trees)
        found.append(own or _by_flags(log, number, call, wanted))
    flags = [name for each in found if each.flagged for name in each.schema.features]
    if not flags:
        return _masked(log, found)
    log = _with_masks(log, allowed, found)
    log.reading["assumptions"].append(UNSAVED.format(", ".join(dict.fromkeys(flags))))
    return (
        log if stages else _with_features(log, found[0].schema, found[0].features(log, log.states))
    )


def _by_flags(log: Log, stage: int, call: probing.Call, offered: np.ndarray) -> Restriction:
    found = Restriction.by_flags(log.schema.actions, [None if each else BARRED for each in offered])
    if not log.schema.stages:
        return dataclasses.replace(found, function=call)
    name = log.schema.features[0]
    return dataclasses.replace(found, function=lambda rows: call(rows.assign(**{name: stage + 1})))


def _called(
    function: Function, actions: Labels, wanted: np.ndarray, frame: "pd.DataFrame"
) -> np.ndarray:
    rows = np.arange(len(frame))
    return _booleans(answer_for(function, frame, frame.index, rows), actions, wanted, rows)


def _booleans(answer: Any, actions: Labels, wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(N, A) from a function's answer, which needs a column for each `wanted` action."""
    import pandas as pd

    expected = "It must return a data frame of booleans, with a column for each action"
    names = ", ".join(actions.name(code) for code in np.flatnonzero(wanted)[:20].tolist())
    if not isinstance(answer, pd.DataFrame) or len(answer) != len(rows):
        found = (
            f"{len(answer):,} rows" if isinstance(answer, pd.DataFrame) else type(answer).__name__
        )
        raise InputError(
            f"allowed was given {len(rows):,} rows, and gave {found}. {expected}: {names}."
        )
    codes, allowed = actions.find(answer.columns), np.zeros((len(rows), len(actions)), bool)
    idle = int(actions.find([NO_DECISION])[0])
    for code in sorted(np.flatnonzero(wanted).tolist(), key=lambda code: code == idle):
        if code == idle and code not in codes:
            allowed[:, code] = ~allowed.any(1)
            continue
        if code not in codes:
            raise InputError(f"allowed gave no column '{actions.name(code)}'. {expected}: {names}.")
        cells = answer.iloc[:, int(np.argmax(codes == code))]
        if not (valid := cells.isin([True, False, 0, 1]).to_numpy()).all():
            raise InputError(
                f"In column '{actions.name(code)}', row {rows[valid.argmin()] + 1}, allowed gave "
                f"'{cells.iloc[valid.argmin()]!s:.60}'; expected True or False."
            )
        allowed[:, code] = cells.to_numpy(bool)
    return allowed


def _refuse_outcomes(log: Log, source: Table, read: Sequence[str]) -> None:
    """Over several steps, a function may read those of earlier rows."""
    for role in ("action", "reward") if log.terminated.all() and not log.schema.stages else ():
        for name in log.reading["columns"][role]:
            if source.place(name) in map(source.place, read):
                raise InputError(
                    f"allowed reads the column '{name}', which is the {role}. It may only read "
                    "what is known before the decision."
                )


def _named(log: Log) -> list[str]:
    return [*dict.fromkeys([*log.schema.features, *log.schema.states.columns])]


def _unnamed(log: Log) -> list[str]:
    """The other columns that may describe a row."""
    others = *log.reading["ignored_columns"], *log.reading["columns"].get("time", ())
    return [name for name in others if name not in _named(log)]


def _unrestricted(log: Log) -> Restriction:
    return Restriction.of(log.schema, [ALLOWED] * len(log.schema.actions))


def _with_columns(log: Log, source: Table, names: Sequence[str]) -> Log:
    """What limits the actions has swayed them, so it must be adjusted for."""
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
    return _with_features(dataclasses.replace(log, reading=reading), schema, now, ahead)


def _with_features(
    log: Log, added: Schema, now: np.ndarray, ahead: np.ndarray | None = None
) -> Log:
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


def _with_masks(log: Log, allowed: np.ndarray, found: Sequence[Restriction]) -> Log:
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


def _masked(log: Log, found: Sequence[Restriction], name: str = "allowed") -> Log:
    """With one restriction for each stage, or else a single one for all states."""
    if log.schema.stages:
        allowed, found = np.zeros((len(log), len(log.schema.actions)), bool), list(found)
        for number, rows in enumerate(log.rows_by_stage()):
            found[number] = own = _at_stage(found[number], log, number, log.actions[rows])
            allowed[rows] = _checked(own, log, log.states[rows], name, rows)
        return _with_masks(log, allowed, found)
    parts = [log.states, log.next_states, *filter(None, [log.fixed_starts])]
    if log.schema.features:
        _checked(found[0], log, log.states, name, np.arange(len(log)))
        masks, places = distinct_masks(np.vstack([found[0].in_log(log, each) for each in parts]))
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


def _at_stage(found: Restriction, log: Log, number: int, taken: np.ndarray) -> Restriction:
    """A stage offers only the actions that someone took there."""
    trees = [tree if code in taken else BARRED for code, tree in enumerate(found.trees)]
    if (name := log.schema.features[0]) in found.schema.features:
        trees = [branches.given(t, found.schema.features.index(name), number + 1) for t in trees]
    later = log.schema.features[log.schema.stages[number].history :]
    for place, name in enumerate(found.schema.features):
        if name in later:
            labels = found.schema.categories_of(name)
            gap = np.nan if labels is None else labels.find([""])[0]
            trees = [branches.given(tree, place, gap) for tree in trees]
    return Restriction.of(found.schema, trees)


def _checked(
    found: Restriction, log: Log, states: States, name: str, rows: np.ndarray | None
) -> np.ndarray:
    """(N, A), with an action in every state."""
    allowed = allowed_by(found.trees, found.features(log, states), or_all=False)
    if not (stuck := ~allowed.any(1)).any():
        return allowed
    if rows is not None:
        raise NoActionError.at(log, rows[stuck], name)
    state = log.schema.states.name(int(stuck.argmax()))
    raise InputError(f"In state '{state}', {name} permits none of the log's actions.")
