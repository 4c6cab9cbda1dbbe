"""Cells that were read as they stand, but that hardly mean what they say."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from jaxoffpac.logs.predict import MISSING_WORDS, Labels
from jaxoffpac.logs.reading.roles import Roles
from jaxoffpac.logs.reading.table import Table

# A text state may well be called NA or nan.
NEVER_A_STATE = ("n/a", "#n/a", "<na>", "null")
ABSURD_JUMP = 1e9


def refuse_absurd(table: Table, columns: Sequence[str], values: np.ndarray) -> None:
    """Refuse the few numbers, such as 1e30, beside which the rest of their column would vanish."""
    values = values.reshape(len(values), -1)
    largest = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    for place in np.flatnonzero(largest >= ABSURD_JUMP).tolist():
        sizes = np.nan_to_num(np.abs(values[:, place]))
        ladder = np.maximum(np.unique(sizes[sizes > 0]), 1)
        # Zeros have no scale, so beside them alone a number must be larger still.
        below = np.append(ABSURD_JUMP, ladder[:-1])
        for rung in np.flatnonzero(ladder >= ABSURD_JUMP * below)[-1:]:
            if (absurd := sizes >= ladder[rung]).mean() <= 0.5:
                raise table.fault(
                    columns[place],
                    int(absurd.argmax()),
                    f", far beyond the rest of the column, which reaches "
                    f"{sizes[~absurd].max():.6g}. Correct it, or empty the cell if it stands for "
                    "a missing value.",
                )


def missing_labels(table: Table, roles: Roles, columns: Sequence[str]) -> Iterator[str]:
    """A warning for each of `columns` in which a word such as NA was read as a label."""
    for column in columns:
        found = table.among(column, MISSING_WORDS) & ~table.among(column)
        is_state = column in roles.state and found.any()
        if is_state and np.isnan(table.rough_numbers(column)[~table.gaps(column)]).any():
            found &= table.among(column, NEVER_A_STATE)
        if found.any():
            yield (
                f"{table.where(column, int(found.argmax()))}, which looks like a missing value but "
                f"was read as one label (rows like that: {found.sum():,}). Fill in or remove those "
                "rows, or rename the label if it is meant."
            )


def empty_states(table: Table, roles: Roles) -> Iterator[str]:
    """A note for each state column that has empty cells."""
    for column in roles.state:
        if count := table.among(column).sum():
            yield f"The empty cells of '{column}' ({count:,}) were taken as a label of their own."


def similar_labels(labels: Labels) -> Iterator[str]:
    """A warning for each column with labels that differ only as Low, low and LOW. do."""
    for column, texts in zip(labels.columns, zip(*labels.texts, strict=True), strict=False):
        groups = collections.defaultdict(list)
        for label in Labels.of([column], zip(set(texts))).texts:
            groups[Labels.likeness(label)].append(label)
        if alike := [group for group in groups.values() if len(group) > 1]:
            spellings = ", ".join(f"'{text}'" for (text,) in alike[0][:5])
            more = f" (and {len(alike) - 1:,} more such groups)" * (len(alike) > 1)
            yield (
                f"Column '{column}' has {spellings}{more}, which were read as different labels. "
                "Spell them alike if they mean the same, and else rename them."
            )
