"""A function from rows to allowed actions as decision trees, found by calling it.

Bisection locates each threshold to the last bit. The function is then tabulated on the grid that
the thresholds and labels span, and the trees are tested against it on further rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxoffpac.logs.data import tree_edits
from jaxoffpac.logs.data.columns import Column, stacked
from jaxoffpac.logs.data.restriction import distinct_masks
from jaxoffpac.logs.predict import Leaf, Question, Tree, allowed_by

if TYPE_CHECKING:
    import pandas as pd

Call = Callable[["pd.DataFrame"], np.ndarray]
"""From rows to (N, A) booleans."""
SAMPLED_ROWS, SCANNED_VALUES, TESTED_ROWS = 64, 200, 5_000
MOST_THRESHOLDS, MOST_CELLS = 40, 200_000


class Axis(NamedTuple):
    """A column's cells. The last of `cells` is a gap if the column has `cuts`."""

    cells: pd.Series
    """A value from each, as the function takes it."""
    codes: np.ndarray | None = None
    cuts: Sequence[Question] = ()


def columns_read(call: Call, frame: pd.DataFrame, allowed: np.ndarray) -> list[str]:
    """Those without which the function fails, or answers otherwise."""
    sample = frame.iloc[_sampled(allowed)]
    if (usual := _tried(call, sample)) is None:
        return []
    return [n for n in dict.fromkeys(frame) if not _gives(call, sample.drop(columns=n), usual)]


def as_trees(
    call: Call, frame: pd.DataFrame, columns: Mapping[str, Column], allowed: np.ndarray
) -> list[Tree] | None:
    """For each action, a tree over `columns` that gives `allowed`, if the function is such trees.

    Args:
        columns: By their names in `frame`.
    """
    import pandas as pd

    sample, rng = frame.iloc[_sampled(allowed)], np.random.default_rng(0)
    if (axes := _axes(call, frame, sample, columns)) is None:
        return None
    # A threshold may only show where other columns are past theirs, as no logged row need be.
    rows = np.arange(len(sample))
    drawn = {
        name: axis.cells.iloc[rng.integers(len(axis.cells), size=len(rows))]
        for name, axis in axes.items()
    }
    varied = pd.concat([sample, _edited(sample, rows, drawn)])
    if (axes := _axes(call, frame, varied, columns)) is None:
        return None
    shape = [len(axis.cells) for axis in axes.values()]
    if (size := math.prod(shape)) > MOST_CELLS:
        return None
    picks = np.indices(shape).reshape(len(shape), size)
    cells = {
        name: axis.cells.iloc[at] for (name, axis), at in zip(axes.items(), picks, strict=True)
    }
    if (grid := _tried(call, _edited(sample, np.zeros(size, int), cells))) is None:
        return None
    trees = [_tree(each.reshape(shape), [*axes.values()]) for each in grid.T]

    features = stacked([*columns.values()], len(frame))
    rows, *donors = rng.integers(len(frame), size=(len(columns) + 1, TESTED_ROWS))
    mixed = {name: frame[name].iloc[each] for name, each in zip(columns, donors, strict=True)}
    mixed_features = features[
        np.array(donors, int).reshape(-1, TESTED_ROWS).T, np.arange(len(columns))
    ]
    found, expected = (allowed_by(trees, x, or_all=False) for x in (features, mixed_features))
    holds = np.array_equal(found, allowed) and _gives(call, _edited(frame, rows, mixed), expected)
    return trees if holds else None


def _axes(
    call: Call, frame: pd.DataFrame, sample: pd.DataFrame, columns: Mapping[str, Column]
) -> dict[str, Axis] | None:
    axes = {}
    for place, (name, column) in enumerate(columns.items()):
        if (axis := _axis(call, frame, sample, name, column, place)) is None:
            return None
        axes[name] = axis
    return axes


def _axis(
    call: Call, frame: pd.DataFrame, sample: pd.DataFrame, name: str, column: Column, place: int
) -> Axis | None:
    import pandas as pd

    values, examples = np.unique(column.values, return_index=True)
    known = values[~np.isnan(values)]
    if column.labels is not None or np.isin(known, (0, 1)).all():
        return Axis(frame[name].iloc[examples], values)
    if column.date_form:
        return None

    def at(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray | None:
        return _tried(call, _edited(sample, rows, {name: pd.Series(numbers)}))

    beyond = (np.ptp(known) + 1) * np.array([0.1, 1, 1e3])
    scanned = known[np.linspace(0, len(known) - 1, SCANNED_VALUES).astype(int)]
    own = np.nan_to_num(np.asarray(pd.to_numeric(sample[name], errors="coerce"), float))
    scanned = np.unique(np.r_[scanned, own, known[0] - beyond, known[-1] + beyond, 0])
    rows = np.arange(len(sample))
    if (answers := at(rows.repeat(len(scanned)), np.tile(scanned, len(rows)))) is None:
        return None
    answers = answers.reshape(len(rows), len(scanned), -1)
    rows, steps = np.nonzero((answers[:, 1:] != answers[:, :-1]).any(2))
    low, high, below = _ranks(scanned[steps]), _ranks(scanned[steps + 1]), answers[rows, steps]
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        if (found := at(rows, _floats(middle))) is None:
            return None
        same = (found == below).all(1)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    if len(low := np.unique(low)) > MOST_THRESHOLDS:
        return None
    # Of two neighbouring floats, the one with fewer digits is the function's own constant.
    cuts = [
        Question(place, "<=", (a,)) if len(repr(a)) <= len(repr(b)) else Question(place, "<", (b,))
        for a, b in zip(_floats(low).tolist(), _floats(low + 1).tolist(), strict=True)
    ]
    last = _floats(low[-1:] + 1) if cuts else known[:1]
    return Axis(pd.Series(np.r_[_floats(low), last, np.nan]), None, cuts)


def _tree(allowed: np.ndarray, axes: Sequence[Axis], place: int = 0) -> Tree:
    if allowed.all() or not allowed.any():
        return Leaf(int(allowed.any()))
    below, (_, codes, cuts) = [_tree(each, axes, place + 1) for each in allowed], axes[place]
    if codes is None:
        return tree_edits.ranges(place, cuts, below[:-1], below[-1])
    keys = (None if math.isnan(code) else code for code in codes.tolist())
    # A label that the log lacks is allowed only what every known one is.
    other = _tree(np.asarray(allowed.all(0)), axes, place + 1)
    return tree_edits.among(place, dict(zip(keys, below, strict=True)), other)


def _sampled(allowed: np.ndarray) -> np.ndarray:
    """A few rows, in order, as many with each mask as with any other."""
    places, rng = distinct_masks(allowed)[1], np.random.default_rng(0)
    rarity = 1 / np.bincount(places)[places]
    size = min(SAMPLED_ROWS, len(places))
    return np.sort(rng.choice(len(places), size, replace=False, p=rarity / rarity.sum()))


def _edited(frame: pd.DataFrame, rows: np.ndarray, cells: Mapping[str, pd.Series]) -> pd.DataFrame:
    edited = frame.iloc[rows].reset_index(drop=True)
    for name, values in cells.items():
        edited[name] = values.reset_index(drop=True)
    return edited


def _tried(call: Call, frame: pd.DataFrame) -> np.ndarray | None:
    """The rows are made up, so the user's function may fail on them in any way."""
    try:
        with np.errstate(all="ignore"):
            return call(frame)
    except Exception:
        return None


def _gives(call: Call, frame: pd.DataFrame, expected: np.ndarray) -> bool:
    return (found := _tried(call, frame)) is not None and np.array_equal(found, expected)


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers in the floats' order, so that neighbouring floats differ by 1."""
    return np.abs(numbers).view(np.int64) * np.where(numbers < 0, -1, 1)


def _floats(ranks: np.ndarray) -> np.ndarray:
    return np.abs(ranks).view(np.float64) * np.where(ranks < 0, -1, 1)
