"""A sequential trial with one row a person, as a log with one row for each decision.

The state at a stage is the person's history: the stage's number, the columns known so far and the
earlier actions. So it is Markov by construction.
"""

import dataclasses
import itertools
from typing import TYPE_CHECKING

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import Log, States, marks, normalised_weights
from jaxoffpac.logs.predict import MISSING_WORDS, Labels, Schema, Stage
from jaxoffpac.logs.reading import cell_checks, layout_checks, outcomes
from jaxoffpac.logs.reading.columns import read_labels
from jaxoffpac.logs.reading.features import find_features, read_features
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.limits import MAX_ACTIONS, check_rows
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.logs.reading.user_functions import column_named

if TYPE_CHECKING:
    import pandas as pd

NO_DECISION = "none"
"""The action of a person who went on in the trial, and has no action at some stage."""
OF_LONG_TABLES = (
    *("state", "action", "time", "one_step", "next_state", "next_features", "terminated"),
    *("truncated", "last_row", "continuous_actions", "start_states", "starts", "propensity"),
    "horizon",
)


def read_trial(table: Table, layout: Layout, assumptions: list[str], undecided: np.ndarray) -> Log:
    """`undecided`, (rows, stages), marks the actions that are written but were never due."""
    names, stages = _histories(table, layout)
    check_rows(table.rows * len(stages), f"the stages of {table.name}")
    source, people = table, np.arange(table.rows)
    weights = outcomes.read_weights(table, layout, people)
    if weights is not None:
        table = table.take(weights > 0)
        undecided = undecided[weights > 0]
        weights = weights[weights > 0]
    final = np.ones(table.rows, bool)
    rewards, missing, filled = outcomes.read_rewards(table, layout, final, assumptions)
    blank = np.column_stack([table.among(stage.action, MISSING_WORDS) for stage in stages])
    if blank[:, 0].any():
        raise table.fault(stages[0].action, int(blank[:, 0].argmax()), "; expected an action.")
    # Someone with neither a further action nor an outcome has left, though maybe after a visit.
    went_on = ~(missing[:, None] & np.logical_and.accumulate(blank[:, ::-1], 1)[:, ::-1])
    present = _present(table, layout, went_on)
    actions, taken = _actions(table, stages, blank | undecided, went_on | undecided)

    decided = [stage.action for stage in stages]
    measured = [name for name in names[1:] if name not in decided]
    found = find_features(table, measured)
    values = read_features(table, found)
    cell_checks.refuse_absurd(table, measured, values)
    wide = dict(zip(measured, values.T, strict=True))
    labels = {each.columns[0]: each for each in found.categories}
    for name in decided[:-1]:
        labels[name], wide[name] = read_labels(table, [name], MAX_ACTIONS, empty_is_label=True)

    person, stage = np.nonzero(present)
    features, categories = np.full((len(person), len(names)), np.nan), []
    features[:, 0] = stage + 1
    history = np.array([each.history for each in stages])[stage]
    for place, name in enumerate(names[1:], 1):
        known, cells = place < history, wide[name][person]
        if name in labels:
            own, cells = _with_unknown(name, labels[name], cells.astype(int), known)
            categories.append(own)
        features[:, place] = cells if name in labels else np.where(known, cells, np.nan)

    terminated, last = stage == len(stages) - 1, np.diff(person, append=-1) != 0
    states = States(None, features)
    owner = layout.unit or layout.episode
    units = table.groups([owner]) if owner else None
    if owner and units is not None:
        table.check_filled([owner], units)
    used = {"unit": [owner], "features": measured, "action": decided}
    used |= {"reward": [layout.reward], "weight": [layout.weight]}
    used = {role: tuple(each) for role, each in used.items() if each and all(each)}
    named = [name for each in used.values() for name in each]
    warnings = [
        text for each in (actions, *found.categories) for text in cell_checks.similar_labels(each)
    ]
    warnings += layout_checks.unused_weights(table, layout.weight, [*named, *layout.ignore])
    assumptions += [
        f"Where someone went on without a '{name}' ({count:,}), the action is '{NO_DECISION}'."
        for name, count in zip(decided, (blank & went_on).sum(0), strict=True)
        if count
    ]
    assumptions += [
        f"Where --allowed permits no '{name}' ({count:,}), the one on record was not counted."
        for name, count in zip(decided, undecided.sum(0), strict=True)
        if count
    ]
    rows, episodes = table.positions[person], person.astype(np.int32)
    return Log(
        episodes=episodes,
        states=states,
        actions=taken[person, stage],
        rewards=np.where(terminated, (-rewards if layout.minimise else rewards)[person], 0.0),
        next_states=states[np.arange(len(person)) + ~last],
        terminated=terminated,
        fixed_starts=None,
        schema=Schema(Labels((), ()), actions, names, tuple(categories), stages, found.dates),
        reading={
            "columns": used,
            "ignored_columns": table.unused(named),
            "rows": source.rows,
            "dropped_rows": 0,
            "episodes": table.rows,
            "terminated": int(terminated.sum()),
            "truncated": table.rows - int(terminated.sum()),
            "endings": "",
            "given_starts": False,
            "filled": filled,
            "weightless_rows": source.rows - table.rows,
            "assumptions": assumptions,
            "warnings": warnings,
        },
        rows=rows,
        next_rows=np.where(last, np.int32(-1), rows),
        unit_codes=None if units is None else units[person],
        source=source,
        sampling_weights=None if weights is None else normalised_weights(weights[person], episodes),
        missing=marks(missing[person] & terminated),
        censored=marks(last & ~terminated),
        minimise=bool(layout.minimise),
    )


def rows_at_stage(people: "pd.DataFrame", log: Log, number: int) -> "pd.DataFrame":
    """The source's rows as a function sees them at a stage: with its number, and nothing later."""
    schema, rows = log.schema, people.copy()
    later = schema.features[schema.stages[number].history :]
    for name in *later, schema.stages[-1].action, *log.reading["columns"]["reward"]:
        name = column_named(rows, name)
        rows[name] = rows[name].where(np.zeros(len(rows), bool))
    rows[schema.features[0]] = number + 1
    return rows


def _histories(table: Table, layout: Layout) -> tuple[tuple[str, ...], tuple[Stage, ...]]:
    """The features in the order in which they become known, and the stages."""
    defaults = {field.name: field.default for field in dataclasses.fields(Layout)}
    for name in OF_LONG_TABLES:
        if (value := getattr(layout, name)) is not defaults[name] and np.size(value):
            raise InputError(
                f"--stages reads one row a person, with labels as actions, so "
                f"--{name.replace('_', '-')} does not apply. Leave one of them out."
            )
    names, stages = [_free_name(table), *layout.features], []
    for action, *known in layout.stages:
        names += known
        stages.append(Stage(action, len(names)))
        names.append(action)
    table.require(
        names[1:], " Name the right one with --stages, as in first=age,sex second=response."
    )
    table.require([layout.reward], " Name the right one with --reward.")
    table.require(layout.ignore)
    places = [table.place(name) for name in (*names[1:], layout.reward)]
    for name, place in zip(names[1:], places, strict=False):
        if place == places[-1]:
            raise InputError(f"Column '{name}' is the reward, so it cannot be among --stages.")
        if places.count(place) > 1:
            raise InputError(
                f"--stages names '{name}' twice. Name a column once, where it becomes known: "
                "later stages see all earlier columns and actions."
            )
    return tuple(names[:-1]), tuple(stages)


def _free_name(table: Table) -> str:
    """For the stage's number. A trial may well have a column `stage` of its own, for a disease."""
    names = itertools.chain(["stage"], (f"decision{n or ''}" for n in itertools.count()))
    return next(name for name in names if name not in table)


def _present(table: Table, layout: Layout, went_on: np.ndarray) -> np.ndarray:
    """(people, stages): also those who were measured for a stage like the others, and then left.

    Their leaving may well depend on those measurements.
    """
    present = went_on.copy()
    for number, (_, *names) in enumerate(layout.stages):
        if number and names:
            known = ~np.column_stack([table.among(name, MISSING_WORDS) for name in names])
            usual = known[went_on[:, number]].all(0)
            present[:, number] |= went_on[:, number - 1] & known.any(1) & known[:, usual].all(1)
    return present


def _actions(
    table: Table, stages: tuple[Stage, ...], blank: np.ndarray, went_on: np.ndarray
) -> tuple[Labels, np.ndarray]:
    """The actions of all stages together, and each person's code at each stage.

    Someone who left before an action gets `NO_DECISION` if others did, and else another person's.
    That is harmless: the chance of an action together with an outcome stays what it was.
    """
    read = []
    for stage, empty, there in zip(stages, blank.T, went_on.T, strict=True):
        if empty.all():
            raise table.fault(stage.action, 0, ", and no other row has an action.")
        codes, texts = table.take(~empty).labels([stage.action], MAX_ACTIONS)
        places = np.full(table.rows, -1)
        places[~empty] = codes
        if (empty & there).any():
            texts = [*texts, (NO_DECISION,)]
        else:
            places[empty] = np.resize(codes, empty.sum())
        read.append((places, texts))
    labels = Labels.of(["action"], [text for _, texts in read for text in texts])
    return labels, np.column_stack([labels.find(texts)[places] for places, texts in read])


def _with_unknown(
    name: str, labels: Labels, codes: np.ndarray, known: np.ndarray
) -> tuple[Labels, np.ndarray]:
    """A feature's own labels and codes, with the empty label where it is not yet `known`."""
    texts = [labels.texts[code] for code in np.unique(codes[known])] + [("",)] * (not known.all())
    own = Labels.of([name], texts)
    return own, np.where(known, own.find(labels.texts)[codes], own.find([""])[0])
