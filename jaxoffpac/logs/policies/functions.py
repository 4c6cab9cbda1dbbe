"""Policies that are given the log's rows as a data frame."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.encoding import Column, named_columns
from jaxoffpac.logs.labels import Labels, folded
from jaxoffpac.logs.learners.protocol import Choices
from jaxoffpac.logs.policies.policy import ROUNDING
from jaxoffpac.logs.structure import Decisions

if TYPE_CHECKING:
    import pandas as pd

Rule = Callable[["pd.DataFrame"], Any]
"""From rows to an action for all, one for each, or a column of probabilities for each action."""
TRUTHS = ("0", "1"), ("false", "true"), ("no", "yes"), ("No", "Yes")


def frame_of(decisions: Decisions) -> pd.DataFrame:
    """One row for each place, with all of the source's columns.

    A state that has no row of its own, such as the one after a time limit, borrows the other
    columns from a row that is like it.
    """
    log, size = decisions.log, len(decisions)
    if log.source is None or log.rows is None or log.next_rows is None:
        raise InputError("This policy needs the log's table. Read the log with read_log.")
    owners = decisions.owners[size:]
    own, like = np.where(owners >= 0, log.next_rows[owners], -1), log.rows[owners]
    if decisions.places.codes is not None:
        examples = np.full(len(log.schema.states), log.rows[0])
        examples[log.states.codes] = log.rows
        like = examples[decisions.places.codes[size:]]
    rows = np.r_[log.rows, np.where(own >= 0, own, like)]
    frame = log.source.frame().iloc[rows].reset_index(drop=True)
    if len(borrowed := size + np.flatnonzero(own < 0)):
        for column in named_columns(log.schema, decisions.places[borrowed]):
            name = column_named(frame, column.name)
            frame[name] = _replaced(frame[name], borrowed, column)
    return frame


def column_named(frame: pd.DataFrame, name: str) -> str:
    """The frame's spelling of a column's name."""
    for spelling in (str, folded):
        if found := [each for each in frame.columns if spelling(each) == spelling(name)]:
            return found[0]
    listed = ", ".join(map(str, frame.columns[:30]))
    raise InputError(f"The policy needs the column '{name}', and the log has only: {listed:.400}.")


def column_rule(name: str) -> Rule:
    return lambda frame: frame[column_named(frame, name)]


def classifier_rule(classifier: Any, decisions: Decisions) -> Rule:
    """Its predicted labels, from the columns that it was fitted to, or else the log's features."""
    named = named_columns(decisions.log.schema, decisions.places[np.arange(1)])
    fitted_to = getattr(classifier, "feature_names_in_", None)
    names = [column.name for column in named] if fitted_to is None else list(fitted_to)
    features = decisions.log.schema.features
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


def choices_of_rule(rule: Rule, decisions: Decisions) -> Choices:
    import pandas as pd

    frame, actions = frame_of(decisions), decisions.log.schema.actions
    size, answer = len(frame), rule(frame)
    if isinstance(answer, pd.Series | pd.DataFrame) and len(answer) == size:
        # An answer that pandas has regrouped still says which row each entry is for.
        shuffled = answer.index.is_unique and answer.index.isin(pd.RangeIndex(size)).all()
        answer = answer.sort_index() if shuffled else answer
    if not actions.texts:
        return _quantities(answer, actions, size)
    cells = _cells(answer, size)
    if _are_combinations(answer, cells, actions):
        order = decisions.log.reading["columns"]["action"]
        named = set(getattr(answer, "columns", ())) == set(order)
        parts = np.asarray(answer[list(order)] if named else cells).astype(int)
        labels, index = np.unique(parts, axis=0, return_inverse=True)
        table, index = None, index.ravel()
    elif cells.shape[1] > 1 or _is_one_certainty(answer, cells, actions):
        labels, table, index = _probabilities(answer, actions, decisions)
    else:
        index, labels = pd.factorize(cells[:, 0])
        if (index < 0).any():
            raise InputError(f"The policy gives no action for {_row(decisions, index < 0)}.")
        table = None
    return Choices(*in_log_codes(list(labels), table, actions, index), looks_further=True)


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
    answer: ArrayLike, actions: Labels, decisions: Decisions
) -> tuple[Sequence[Hashable], np.ndarray, np.ndarray]:
    labels = list(getattr(answer, "columns", actions.texts))
    probs = checks.numbers("The policy's probabilities", answer, ("rows", len(labels)))
    totals = probs.sum(1)
    if (wrong := (probs < 0).any(1) | (np.abs(totals - 1) > ROUNDING)).any():
        raise InputError(
            f"For {_row(decisions, wrong)}, the policy's probabilities are "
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
    return Choices(chosen, np.arange(size), looks_further=True)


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
    changed = series.astype(object)
    changed.iloc[rows] = values
    try:
        typed = changed.astype(series.dtype)
    except (TypeError, ValueError):
        return changed.infer_objects()
    return typed if ((typed == changed) | changed.isna()).all() else changed.infer_objects()


def _row(decisions: Decisions, places: np.ndarray) -> str:
    owner, rows = decisions.owners[places.argmax()], decisions.log.rows
    if owner < 0 or rows is None:
        return "a start state"
    return f"{'the state after ' * bool(places.argmax() >= len(decisions))}row {rows[owner] + 1}"
