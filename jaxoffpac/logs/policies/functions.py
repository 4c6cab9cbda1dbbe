"""Policies that are given the log's rows as a data frame."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.encoding import Column, named_columns
from jaxoffpac.logs.labels import Labels, folded
from jaxoffpac.logs.learners.protocol import Choices
from jaxoffpac.logs.log import Log, stage_numbers
from jaxoffpac.logs.moments import ISO, TIME_OF_DAY
from jaxoffpac.logs.policies.policy import ROUNDING
from jaxoffpac.logs.reading.answers import answer_for, column_named
from jaxoffpac.logs.reading.stages import NO_DECISION, rows_at_stage
from jaxoffpac.logs.structure import Decisions

if TYPE_CHECKING:
    import pandas as pd

Rule = Callable[["pd.DataFrame"], Any]
"""From rows to an action for all, one for each, or a column of probabilities for each action."""
TRUTHS = ("0", "1"), ("false", "true"), ("no", "yes"), ("No", "Yes")


class Shown(NamedTuple):
    """Some places as rows of the source."""

    places: np.ndarray
    frame: pd.DataFrame
    source: pd.Index
    rows: np.ndarray
    """The row of `source` that each place has, or borrows."""


def frame_of(decisions: Decisions) -> pd.DataFrame:
    """One row for each place, with all of the source's columns."""
    import pandas as pd

    parts = shown_rows(decisions)
    frame = pd.concat([part.frame for part in parts], ignore_index=True)
    return frame.iloc[np.argsort(np.concatenate([part.places for part in parts]))]


def shown_rows(decisions: Decisions) -> list[Shown]:
    """What a function is given: all places at once, or each stage's in turn.

    A state that has no row of its own, such as the one after a time limit, borrows the other
    columns from a row that is like it.
    """
    import pandas as pd

    log, size = decisions.log, len(decisions)
    if log.source is None or log.rows is None or log.next_rows is None:
        raise InputError("This policy needs the log's table. Read the log with read_log.")
    source, owners = log.source.frame(), decisions.owners[size:]
    own, like = np.where(owners >= 0, log.next_rows[owners], -1), log.rows[owners]
    if decisions.places.codes is not None:
        examples = np.full(len(log.schema.states), log.rows[0])
        examples[log.states.codes] = log.rows
        like = examples[decisions.places.codes[size:]]
    rows = np.searchsorted(log.source.positions, np.r_[log.rows, np.where(own >= 0, own, like)])
    if log.schema.stages:
        numbers = stage_numbers(log.schema, decisions.places)
        by_stage = ((n, np.flatnonzero(numbers == n)) for n in np.unique(numbers).tolist())
        return [
            Shown(at, rows_at_stage(source.iloc[rows[at]], log, n), source.index, rows[at])
            for n, at in by_stage
        ]
    frame = source.iloc[rows].copy()
    if len(borrowed := size + np.flatnonzero(own < 0)):
        for column in named_columns(log.schema, decisions.places[borrowed]):
            if column.name in log.source:
                name = column_named(frame, column.name)
                frame[name] = _replaced(frame[name].reset_index(drop=True), borrowed, column).array
    if source.index.equals(pd.RangeIndex(len(source))):  # Such labels are free to go on counting.
        frame.index = pd.Index(
            np.where(frame.index.duplicated(), len(source) + np.arange(len(rows)), rows)
        )
    return [Shown(np.arange(len(rows)), frame, source.index, rows)]


def column_rule(name: str) -> Rule:
    return lambda frame: frame[column_named(frame, name)]


def classifier_rule(classifier: Any, log: Log) -> Rule:
    """Its predicted labels, from the columns that it was fitted to, or else the log's features."""
    named = named_columns(log.schema, log.states[np.arange(1)])
    fitted_to = getattr(classifier, "feature_names_in_", None)
    names = [column.name for column in named] if fitted_to is None else list(fitted_to)
    features = log.schema.features
    if fitted_to is None and 0 < len(features) == getattr(classifier, "n_features_in_", None):
        names = list(features)

    def rule(frame: pd.DataFrame) -> np.ndarray:
        inputs = frame[[column_named(frame, name) for name in names]].set_axis(names, axis=1)
        try:
            return classifier.predict(inputs.to_numpy() if fitted_to is None else inputs)
        except ValueError as error:
            raise InputError(
                f"The policy cannot predict from {', '.join(names)}: {error}"
            ) from error

    return rule


def by_stage(rules: Mapping[str, Any], decisions: Decisions) -> Rule:
    """From each stage's action column to an action, a function or a classifier."""
    schema, own = decisions.log.schema, {folded(name): rule for name, rule in rules.items()}
    names = [stage.action for stage in schema.stages]
    if not names or set(own) != set(map(folded, names)):
        raise InputError(
            f"The policy is a dict of {', '.join(map(str, rules)):.200}. A dict needs a log that "
            f"was read with stages, and an entry for each{': ' * bool(names)}{', '.join(names)}."
        )

    def rule(frame: pd.DataFrame) -> Any:
        number = int(frame[schema.features[0]].iloc[0]) - 1
        found = own[folded(names[number])]
        if hasattr(found, "act"):
            return found.act(frame)
        if hasattr(found, "predict"):
            return classifier_rule(found, decisions.log.at_stage(number))(frame)
        return found(frame) if callable(found) else found

    return rule


def choices_of_rule(rule: Rule, decisions: Decisions) -> Choices:
    def on(parts: Iterable[Shown]) -> Choices:
        found = [(part.places, _choices(rule, part, decisions)) for part in parts]
        return dataclasses.replace(joined(found), looks_further=True)

    def probe(names: Sequence[str], donors: np.ndarray) -> Choices:
        return on(_with_donors(part, names, donors) for part in shown_rows(decisions))

    return dataclasses.replace(on(shown_rows(decisions)), probe=probe)


def joined(parts: Sequence[tuple[np.ndarray, Choices]]) -> Choices:
    """The choices at all places, from those at each part's."""
    index, start = np.empty(sum(len(places) for places, _ in parts), np.int64), 0
    for places, choices in parts:
        index[places], start = start + choices.index, start + len(choices.table)
    return Choices(np.vstack([choices.table for _, choices in parts]), index)


def _with_donors(part: Shown, names: Sequence[str], donors: np.ndarray) -> Shown:
    """A donor from another stage is none: the place keeps its own cells."""
    wanted, frame = donors[part.places], part.frame.copy()
    at = np.searchsorted(part.places, wanted).clip(max=len(wanted) - 1)
    at = np.where(part.places[at] == wanted, at, np.arange(len(at)))
    for name in {folded(name) for name in names}:
        for column in (each for each in dict.fromkeys(frame) if folded(each) == name):
            frame[column] = frame[column].iloc[at].set_axis(frame.index)
    return part._replace(frame=frame)


def _choices(rule: Rule, part: Shown, decisions: Decisions) -> Choices:
    import pandas as pd

    schema, size = decisions.log.schema, len(part.frame)
    actions, answer = schema.actions, answer_for(rule, part.frame, part.source, part.rows)
    if not actions.texts:
        return _quantities(answer, actions, size)
    if schema.stages and isinstance(answer, pd.DataFrame):
        stage = schema.stages[int(part.frame[schema.features[0]].iloc[0]) - 1]
        named = [each for each in answer.columns if folded(each) == folded(stage.action)]
        answer = answer[named[0]] if named else answer
    where = functools.partial(row_of, decisions, part.places)
    cells = _cells(answer, size)
    if _are_combinations(answer, cells, actions):
        order = decisions.log.reading["columns"]["action"]
        named = set(getattr(answer, "columns", ())) == set(order)
        parts = np.asarray(answer[list(order)] if named else cells).astype(int)
        labels, index = np.unique(parts, axis=0, return_inverse=True)
        table, index = None, index.ravel()
    elif cells.shape[1] > 1 or _is_one_certainty(answer, cells, actions):
        labels, table, index = _probabilities(answer, actions, where)
    else:
        index, labels = pd.factorize(cells[:, 0])
        if schema.stages and actions.find([NO_DECISION])[0] >= 0:
            index, labels = index % (len(labels) + 1), [*labels, NO_DECISION]
        if (index < 0).any():
            raise InputError(f"The policy gives no action for {where(index < 0)}.")
        table = None
    return Choices(*in_log_codes(list(labels), table, actions, index))


def in_log_codes(
    labels: Sequence[Hashable], table: np.ndarray | None, actions: Labels, index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities of `labels` as those of the log's actions. Without any, one label a row."""
    codes = actions.find(labels)
    for no, yes in TRUTHS:  # A comparison gives True where the log has 1.
        if (codes < 0).all():
            spellings: dict[Hashable, str] = {False: no, True: yes}
            codes = actions.find(
                spellings.get(each, each) if np.isscalar(each) else each for each in labels
            )
    if (codes < 0).all():
        known = ", ".join(text for (text,) in actions.texts[:20])
        raise InputError(
            f"The policy takes none of the log's actions: it has '{labels[0]!s:.60}', and the "
            f"log has {known:.400}."
        )
    if table is None:
        return np.eye(len(actions) + 1, len(actions)), codes[index] % (len(actions) + 1)
    return table @ (codes[:, None] == np.arange(len(actions))), index


def _cells(answer: ArrayLike, size: int) -> np.ndarray:
    """(size, k): a rule's answer for each row."""
    import pandas as pd

    expected = "It must return an action for each, or a column of probabilities for each action."
    try:
        # As objects, a list's labels and gaps stay as they are, but float32 numbers gain digits.
        cells = np.asarray(answer, None if hasattr(answer, "__array__") else object)
        cells = cells if cells.ndim else np.full(size, answer)
        if cells.dtype == object:
            pd.unique(cells.ravel())
    except (TypeError, ValueError) as error:
        raise InputError(f"The policy's answer is not one of labels. {expected}") from error
    if len(cells) != size or cells.ndim > 2 or not cells.size:
        raise InputError(
            f"The policy was given {size:,} rows and returned the shape {cells.shape}. {expected}"
        )
    return cells.reshape(size, -1)


def _are_combinations(answer: ArrayLike, cells: np.ndarray, actions: Labels) -> bool:
    """Whether each row is the several choices of one action, as `act` gives them."""
    known = actions.combinations()
    if known is None or known.shape[1] != cells.shape[1]:
        return False
    return not _names_actions(answer, actions) and bool(np.isin(cells, known).all())


def _is_one_certainty(answer: ArrayLike, cells: np.ndarray, actions: Labels) -> bool:
    """Whether a frame's only column is an action's probability, as `pd.get_dummies` may give."""
    return _names_actions(answer, actions) and set(cells.flat) == {1}


def _names_actions(answer: ArrayLike, actions: Labels) -> bool:
    return bool((actions.find(getattr(answer, "columns", ())) >= 0).any())


def _probabilities(
    answer: ArrayLike, actions: Labels, where: Callable[[np.ndarray], str]
) -> tuple[Sequence[Hashable], np.ndarray, np.ndarray]:
    labels = list(getattr(answer, "columns", actions.texts))
    probs = checks.numbers("The policy's probabilities", answer, ("rows", len(labels)))
    totals = probs.sum(1)
    if (wrong := (probs < 0).any(1) | (np.abs(totals - 1) > ROUNDING)).any():
        raise InputError(
            f"For {where(wrong)}, the policy's probabilities are "
            f"{probs[wrong][0].round(4).tolist()}. They must be 0 or more, and sum to 1."
        )
    table, index = np.unique(probs / totals[:, None], axis=0, return_inverse=True)
    return labels, table, index.ravel()


def _quantities(answer: Any, actions: Labels, size: int) -> Choices:
    width = len(actions.columns)
    if set(actions.columns) <= set(getattr(answer, "columns", ())):
        answer = answer[list(actions.columns)]
    shapes = (), (width,), (size, width), *[(size,)] * (width == 1)
    chosen = checks.numbers("The policy's actions", answer, *shapes)
    chosen = np.broadcast_to(chosen.reshape(-1, width if chosen.ndim else 1), (size, width))
    return Choices(chosen, np.arange(size))


def _replaced(series: pd.Series, rows: np.ndarray, column: Column) -> pd.Series:
    """`series` with a column's values at `rows`, spelt as the source spells them."""
    import pandas as pd

    values = column.values
    if column.labels is not None:
        spelt = series.drop_duplicates().tolist()
        codes = column.labels.find("" if pd.isna(each) else each for each in spelt)
        texts = np.array([text for (text,) in column.labels.texts], object)
        if pd.api.types.is_numeric_dtype(series):
            texts = Column("", np.arange(len(texts)), column.labels).numbers().astype(object)
        texts[codes[codes >= 0]] = np.array(spelt, object)[codes >= 0]
        values = texts[values.astype(int)]
    elif form := column.date_form:
        values = pd.to_datetime(values, unit="D", utc=True).round("s")
        if series.dtype.kind == "M":
            values = values.tz_convert(series.dt.tz)
        else:
            spellings = {ISO: "%Y-%m-%d %H:%M:%S", TIME_OF_DAY: "%H:%M:%S"}
            values = values.strftime(spellings.get(form, form)).str.removesuffix(" 00:00:00")
    elif series.dtype.kind == "m":
        values = pd.to_timedelta(values, unit="D")
    changed = series.astype(object)
    changed.iloc[rows] = values
    try:
        typed = changed.astype(series.dtype)
    except (TypeError, ValueError):
        return changed.infer_objects()
    return typed if ((typed == changed) | changed.isna()).all() else changed.infer_objects()


def row_of(decisions: Decisions, places: np.ndarray, marked: np.ndarray) -> str:
    place, rows = places[marked.argmax()], decisions.log.rows
    if (owner := decisions.owners[place]) < 0 or rows is None:
        return "a start state"
    return f"{'the state after ' * bool(place >= len(decisions))}row {rows[owner] + 1}"
