"""Whether some residuals differ from one group of rows to another."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxoffpac.logs.data.columns import crossed

FEWEST_ROWS = 5
MOST_ACTIONS = 3


class Dependence(NamedTuple):
    chance: float
    """Of so large a difference, were there none."""
    share: float
    """Of the residuals' variance that the groups explain, beyond what chance would."""


def dependence(residuals: np.ndarray, groups: np.ndarray) -> Dependence:
    """A chi-squared test that unequal variances and rare outcomes can only make more cautious."""
    residuals = residuals - residuals.mean()
    sizes, sums, squares = (np.bincount(groups, each) for each in (None, residuals, residuals**2))
    kept, total = sizes >= FEWEST_ROWS, squares.sum()
    if kept.sum() < 2 or total == 0:
        return Dependence(1.0, 0.0)
    sizes, sums, squares = sizes[kept], sums[kept], squares[kept]
    statistic = np.sum(sums**2 / np.maximum(squares, sizes * total / len(groups)))
    freedom = len(sizes) - kept.all()
    share = np.sum((sums**2 - squares) / (sizes - 1)) / total
    return Dependence(float(special.chdtrc(freedom, statistic)), max(float(share), 0.0))


def trend(residuals: np.ndarray, values: np.ndarray) -> Dependence:
    """A score test of a linear term, as cautious as `dependence`."""
    residuals, values = residuals - residuals.mean(), values - values.mean(dtype=float)
    terms, total = residuals * values, (residuals @ residuals) * (values @ values)
    if total == 0:
        return Dependence(1.0, 0.0)
    statistic = terms.sum() ** 2 / max(terms @ terms, total / len(terms))
    return Dependence(float(special.chdtrc(1, statistic)), float(terms.sum() ** 2 / total))


def across_units(residuals: np.ndarray, groups: np.ndarray, units: np.ndarray) -> Dependence:
    """`dependence`, where a unit's rows in one group are a single piece of evidence."""
    cells = crossed(units, groups)
    cell_groups = np.zeros(cells.max() + 1, int)
    cell_groups[cells] = groups
    chance = dependence(np.bincount(cells, residuals), cell_groups).chance
    return dependence(residuals, groups)._replace(chance=chance)


def strongest(found: Iterable[Dependence]) -> Dependence:
    """The clearest of several tests, with its chance raised for their number."""
    found = list(found) or [Dependence(1.0, 0.0)]
    best = min(found, key=lambda each: (each.chance, -each.share))
    return best._replace(chance=min(best.chance * len(found), 1.0))


def bands(values: np.ndarray, count: int) -> np.ndarray:
    """About equally large groups, from the lowest values up. Equal values stay together."""
    edges = np.quantile(values, np.arange(1, count) / count, method="lower")
    return np.digitize(values, np.unique(edges), right=True)


def commonest(actions: np.ndarray) -> np.ndarray:
    """The few actions that are worth a test each. The rarest adds nothing to the others."""
    return np.argsort(-np.bincount(actions))[:-1][:MOST_ACTIONS]
