"""A function that says what is allowed, as trees or else as columns of flags."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.columns import rule_columns, schema_of, stacked
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.restriction import (
    limiting_columns,
    restriction_by_flags,
    restriction_of,
)
from jaxoffpac.logs.predict import Restriction, Schema
from jaxoffpac.logs.reading import probing
from jaxoffpac.logs.reading.masks import (
    NoActionError,
    masked,
    unnamed_in,
    with_columns,
    with_features,
    with_masks,
)
from jaxoffpac.logs.reading.stages import NO_DECISION, rows_at_stage
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.logs.reading.user_functions import answer_for, column_named

if TYPE_CHECKING:
    import pandas as pd

Function = Callable[["pd.DataFrame"], Any]


UNSAVED = (
    "The allowed= function is no set of thresholds and labels on single columns, so it cannot be "
    "saved. A saved policy and its SQL read its answers from these columns instead: {}."
)


def by_function(log: Log, source: Table, function: Function) -> Log:
    assert log.rows is not None
    frame, stages = source.frame(), log.schema.stages
    index, lines, places = frame.index, log.rows, np.searchsorted(source.positions, log.rows)
    allowed, found = np.zeros((len(log), len(log.schema.actions)), bool), []
    for number, rows in enumerate(log.rows_by_stage()):
        shown = frame.iloc[places[rows]]
        shown = rows_at_stage(shown, log, number) if stages else shown
        wanted = np.isin(np.arange(allowed.shape[1]), log.actions[rows])
        answer = answer_for(function, shown, index, places[rows])
        allowed[rows] = _booleans(answer, log.schema, wanted, lines[rows])
        if (stuck := ~allowed[rows].any(1)).any():
            raise NoActionError.at(log, rows[stuck], "allowed")
        call = functools.partial(_called, function, log.schema, wanted)
        read = probing.columns_read(call, shown, allowed[rows])
        _refuse_outcomes(log, source, read)
        log = with_columns(
            log,
            source,
            [n for n in read if source.place(n) in {*map(source.place, unnamed_in(log))}],
        )
        known = rule_columns(log.schema, log.states[rows])
        known = known[1 : stages[number].history] if stages else known
        known = {
            header: each for each in known if (header := column_named(shown, each.name)) in read
        }
        trees = probing.as_trees(call, shown, known, allowed[rows])
        own = trees and restriction_of(schema_of([*known.values()], log.schema.actions), trees)
        found.append(own or _by_flags(log, number, call, wanted))
    flags = [name for each in found if each.flagged for name in each.schema.features]
    if not flags:
        return masked(log, found)
    log = with_masks(log, allowed, found)
    log.reading["assumptions"].append(UNSAVED.format(", ".join(dict.fromkeys(flags))))
    if stages:
        return log
    return with_features(
        log, found[0].schema, stacked(limiting_columns(found[0], log, log.states), len(log))
    )


def _by_flags(log: Log, stage: int, call: probing.Call, offered: np.ndarray) -> Restriction:
    found = restriction_by_flags(log.schema.actions, offered)
    if not log.schema.stages:
        return dataclasses.replace(found, function=call)
    name = log.schema.features[0]
    return dataclasses.replace(found, function=lambda rows: call(rows.assign(**{name: stage + 1})))


def _called(
    function: Function, schema: Schema, wanted: np.ndarray, frame: "pd.DataFrame"
) -> np.ndarray:
    rows = np.arange(len(frame))
    return _booleans(answer_for(function, frame, frame.index, rows), schema, wanted, rows)


def _booleans(answer: Any, schema: Schema, wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(N, A) from a function's answer, which needs a column for each `wanted` action."""
    import pandas as pd

    actions = schema.actions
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
    idle = int(actions.find([NO_DECISION])[0]) if schema.stages else None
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
