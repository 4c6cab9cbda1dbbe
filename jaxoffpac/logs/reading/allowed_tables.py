"""A table of the permitted actions as trees that bar the others."""

import collections
import dataclasses
from collections.abc import Iterable

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data import tree_edits
from jaxoffpac.logs.data.columns import LogRows, rule_columns, schema_of, stacked
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.restriction import ALLOWED, BARRED, restriction_of
from jaxoffpac.logs.predict import Labels, Schema, Tree
from jaxoffpac.logs.reading import columns
from jaxoffpac.logs.reading.features import read_features
from jaxoffpac.logs.reading.masks import masked, named_in, unnamed_in, unrestricted, with_columns
from jaxoffpac.logs.reading.table import Table


def by_table(log: Log, source: Table, table: Table) -> Log:
    schema, stages = log.schema, [stage.action for stage in log.schema.stages]
    action = columns.named(table, schema.actions, "action")[0]
    action = next((name for name in [action, *stages[::-1]] if name in table), action)
    table.require([action])
    states = dict(
        zip(schema.states.columns, columns.named(table, schema.states, "state"), strict=True)
    )
    keys = {name: states.get(name, name) for name in (*named_in(log), *unnamed_in(log))}
    keys = {
        name: own
        for name, own in keys.items()
        if table.place(own) not in (None, table.place(action))
    }
    others = table.unused([action, *keys.values()])
    if others and not (states and set(states) <= set(keys)):
        raise InputError(
            f"Column '{others[0]}' of {table.name} does not describe the log's rows, as "
            f"{', '.join([*named_in(log), *unnamed_in(log)][:30]):.400} do. Rename or remove it."
        )
    log = with_columns(log, source, [name for name in keys if name not in named_in(log)])
    columns.refuse_misspelt(table, schema.actions, [action])
    own, cells = _keys(log, table, keys)
    listed: list[set[tuple]] = [set() for _ in range(len(schema.actions) + 1)]
    codes = columns.look_up(table, dataclasses.replace(schema.actions, columns=(action,)), "action")
    for code, row in zip(codes.tolist(), cells, strict=True):
        listed[code].add(row)
    every = set(cells)
    if _listing(every).actions(stacked(LogRows(log, log.states).columns(own), len(log))).all():
        raise InputError(f"No state of {table.name} is in the log.")
    found = restriction_of(own, [_listing(every - each) for each in listed[:-1]])
    by_stage = [
        found if action not in stages or action == name else unrestricted(log) for name in stages
    ]
    return masked(log, by_stage or [found], table.name)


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
    return tree_edits.among(column, {v: _listing(rests[v], column + 1) for v in ordered}, ALLOWED)
