"""Subgroups as the leaves of a small regression tree, grown best first (Breiman et al., 1984).

A cut is worth its fall in the squared error, less 2 log(cuts tried) variances.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from jaxoffpac.logs.data.columns import Column, named_columns
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.thresholds import CHECK_LEVEL
from jaxoffpac.logs.inference.conditions import Among, Between, Condition, roundest
from jaxoffpac.logs.inference.score_tests import clustered_group_test

MOST_GROUPS = 8
MOST_SEARCHED_ROWS, MOST_SEARCHED_CELLS = 50_000, 2_000_000
# A split by what the policy does must explain this share of how that varies.
WORTHWHILE = 0.02
MOST_PAIRED_COLUMNS, PAIRED_ROWS = 16, 2_000
# The least rows in a group, and their least share.
LEAST_BY_ACTION, LEAST_BY_GAIN = (5, 0.005), (50, 0.05)


class Part(NamedTuple):
    conditions: tuple[Condition, ...]
    rows: np.ndarray
    searched: np.ndarray
    """Its places among the searched rows."""

    @property
    def name(self) -> str:
        return "; ".join(each.text(self.rows) for each in self.conditions) or "everywhere"


class Cut(NamedTuple):
    explained: float
    """The fall in the squared error, less what the best of so many tries would give by chance."""
    log_tries: float
    sides: tuple[Condition, Condition]


class Levels(NamedTuple):
    """A column's distinct values on the searched rows, in order, with any gap last."""

    column: Column
    distinct: np.ndarray
    places: np.ndarray


@dataclasses.dataclass(frozen=True)
class Search:
    log: Log
    sample: np.ndarray
    """The rows that are searched."""
    levels: list[Levels]

    @classmethod
    def of(cls, log: Log) -> Self:
        columns = named_columns(log.schema, log.states)
        size = min(len(log), MOST_SEARCHED_ROWS, MOST_SEARCHED_CELLS // (len(columns) or 1))
        sample = np.random.default_rng(0).choice(len(log), size, replace=False)
        levels = [
            Levels(each, *np.unique(each.values[sample], return_inverse=True)) for each in columns
        ]
        return cls(log, sample, [each for each in levels if len(each.distinct) > 1])

    def by_action(self, actions: np.ndarray) -> list[Part]:
        """Groups within which `actions`, (searched, k), are alike."""
        enough = max(WORTHWHILE * len(actions) * actions.var(0).sum(), 1e-9)

        def split(part: Part) -> Cut | None:
            if len(part.searched) * actions[part.searched].var(0).sum() < enough:
                return None
            best = self._best(part.searched, actions, LEAST_BY_ACTION)
            if best and best.explained >= enough:
                return best
            return self._best_of_pair(part.searched, actions, enough)

        everything = Part((), np.arange(len(self.log)), np.arange(len(self.sample)))
        return self._grown([everything], split)

    def by_gain(self, parts: list[Part], gains: np.ndarray) -> list[Part]:
        """`parts`, divided wherever the searched rows' `gains` clearly differ within one."""
        log_level = np.log(CHECK_LEVEL / len(parts) / (len(self.levels) or 1))

        def split(part: Part) -> Cut | None:
            rows, own = self.sample[part.searched], gains[part.searched]
            best = self._best(part.searched, gains[:, None], LEAST_BY_GAIN)
            if not best or best.explained <= 1e-9 * len(gains) * np.mean(gains**2):
                return None
            p_value = clustered_group_test(
                own, best.sides[0].holds(rows) * 1, self.log.units[rows]
            ).p_value
            return best if np.log(p_value + 1e-300) + best.log_tries < log_level else None

        return self._grown(parts, split)

    def _grown(self, parts: list[Part], split: Callable[[Part], Cut | None]) -> list[Part]:
        parts, splits = list(parts), [split(part) for part in parts]
        while len(parts) < MOST_GROUPS and any(splits):
            at, (*_, sides) = max(
                ((at, each) for at, each in enumerate(splits) if each), key=lambda x: x[1].explained
            )
            parts[at : at + 1] = halves = [self._narrowed(parts[at], side) for side in sides]
            splits[at : at + 1] = map(split, halves)
        return parts

    def _narrowed(self, part: Part, side: Condition) -> Part:
        conditions = {each.column.name: each for each in part.conditions}
        earlier = conditions.get(side.column.name)
        conditions[side.column.name] = side.within(earlier) if earlier else side
        rows, searched = side.holds(part.rows), side.holds(self.sample[part.searched])
        return Part(tuple(conditions.values()), part.rows[rows], part.searched[searched])

    def _best(
        self, searched: np.ndarray, targets: np.ndarray, least: tuple[int, float]
    ) -> Cut | None:
        fewest = max(least[0], least[1] * len(self.sample))
        centred = targets[searched] - targets[searched].mean(0)
        splits = (
            each for column in self.levels for each in _splits(column, searched, centred, fewest)
        )
        return max(splits, key=lambda each: each.explained, default=None)

    def _best_of_pair(self, searched: np.ndarray, targets: np.ndarray, enough: float) -> Cut | None:
        """A split that shows only within one half of another column, as in an exclusive or."""
        few, found = searched[:PAIRED_ROWS], []
        for _, _, places in self.levels[:MOST_PAIRED_COLUMNS]:
            below = places[few] < np.median(places[few])
            half = few[below if below.any() else places[few] == places[few].min()]
            found.append(self._best(half, targets, (LEAST_BY_ACTION[0], 0)))
        best = max(filter(None, found), key=lambda each: each.explained, default=None)
        return best if best and best.explained * len(searched) / len(few) >= 5 * enough else None


def _splits(
    levels: Levels, searched: np.ndarray, centred: np.ndarray, fewest: float
) -> Iterator[Cut]:
    """The best cut of each way to put a column's values in a row."""
    column, places, size = levels.column, levels.places[searched], len(levels.distinct)
    counts = np.bincount(places, minlength=size)
    present = np.flatnonzero(counts)
    if len(present) < 2:
        return
    sums = np.column_stack([np.bincount(places, each, size)[present] for each in centred.T])
    counts, values, order = counts[present], levels.distinct[present], np.arange(len(present))
    # Labels that are numbers may well be in order, and have codes that are.
    orders = [(order, np.log(len(order) - 1))]
    if column.labels is not None:
        orders += [(each, np.log(2) * (len(order) - 1)) for each in np.argsort(sums.T / counts)]
    elif np.isnan(values[-1]):
        orders.append((np.roll(order, 1), np.log(len(order) - 1)))
    for order, log_tries in orders:
        left, totals = np.cumsum(counts[order])[:-1], np.cumsum(sums[order], 0)[:-1]
        right = len(places) - left
        falls = (totals**2).sum(1) * (1 / left + 1 / right) * (np.minimum(left, right) >= fewest)
        if falls.any():
            cut = int(falls.argmax()) + 1
            explained = falls.max() - 2 * log_tries * centred.var(0).max()
            yield Cut(explained, log_tries, _sides(column, *np.split(values[order], [cut])))


def _sides(column: Column, left: np.ndarray, right: np.ndarray) -> tuple[Condition, Condition]:
    if column.labels is not None:
        others = np.setdiff1d(np.arange(len(column.labels)), left)
        return Among(column, left), Among(column, others)
    below, above, gaps = float(left[-1]), float(right[0]), bool(np.isnan(left[0]))
    edge = -np.inf if np.isnan(below) else np.inf if np.isnan(above) else roundest(below, above)
    return Between(column, -np.inf, edge, gaps), Between(column, edge, np.inf, not gaps)
