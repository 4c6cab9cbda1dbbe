"""Estimates with their influence functions, and intervals that allow for a rare outcome."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxoffpac.logs.data.thresholds import LEVEL

TAIL = LEVEL / 2
LEAST_PRIOR_MASS = 1 / 3
# A gain this small beside the returns is the solver's rounding.
NEGLIGIBLE = 1e-9


class Interval(NamedTuple):
    """An estimate with its 95% interval."""

    estimate: float
    low: float
    high: float

    def negated(self) -> "Interval":
        return Interval(0 - self.estimate, 0 - self.high, 0 - self.low)

    def rounded(self, number: float, scale: float) -> str:
        """With two digits of the width and of `scale`, the returns' size. With no width, four."""
        width = self.high - self.low
        has_width = width > NEGLIGIBLE * scale
        digits, size = (2, min(width, scale or width)) if has_width else (4, scale or 1)
        return f"{number:z,.{max(digits - 1 - math.floor(math.log10(size)), 0)}f}"

    def in_words(self, scale: float) -> str:
        return "{} ({} to {})".format(*(self.rounded(number, scale) for number in self))


class Estimate(NamedTuple):
    """A number whose error is, to first order, the sum of its rows' influences."""

    mean: float
    influence: np.ndarray
    """(N,)."""
    weights: np.ndarray
    """(N,): how far it moves with each row's reward."""
    extra_variance: float = 0.0
    """What no row can show: the variance due to pairs that the log lacks."""

    def minus(self, other: "Estimate") -> "Estimate":
        """The paired difference."""
        return Estimate(
            self.mean - other.mean,
            self.influence - other.influence,
            self.weights - other.weights,
            self.extra_variance + other.extra_variance,
        )

    def plus(self, other: "Estimate") -> "Estimate":
        return Estimate(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # pyright: ignore

    def standard_error(self, units: np.ndarray) -> float:
        return float(np.sum(np.bincount(units, self.influence) ** 2) + self.extra_variance) ** 0.5

    def interval(
        self, units: np.ndarray, extremes: tuple[float, float], tail: float = TAIL
    ) -> Interval:
        """A Bayesian bootstrap (Rubin, 1981) over independent `units`, with a pseudo-observation.

        Each end adds one row of typical weight, whose error is the one of `extremes` that pulls
        that way (Gaffke, 2005). With b its pull, m its prior mass and v the clustered variance,
        the upper end is

            mean + m b + sqrt(v + m b^2) q,

        where q is the quantile of a gamma distribution with the bootstrap's skew, stretched like
        Student's. Where a 0/1 outcome never occurred, that is Clopper and Pearson's bound.
        """
        sizes = np.bincount(units, np.abs(self.weights))
        shares = sizes / sizes.sum() if sizes.any() else np.full(len(sizes), 1 / len(sizes))
        # A unit with much of the weight has leverage, which shrinks its own residual.
        influences = np.bincount(units, self.influence) / np.sqrt(1 - np.minimum(shares, 0.5))
        freedom = max(1 / np.sum(shares**2) - 1, 1)
        pulls = np.outer(_typical_weights(self.weights), extremes)

        def half_width(influences: np.ndarray, pseudo: float) -> float:
            variance = np.sum(influences**2) + self.extra_variance
            if variance + pseudo**2 == 0:
                return 0.0
            # The prior mass falls as the rows themselves show errors of that size.
            mass = max(pseudo**2 / (pseudo**2 + variance / 2), LEAST_PRIOR_MASS)
            spread = np.sqrt(variance + mass * pseudo**2)
            skew = 2 * (np.sum((influences / spread) ** 3) + mass * (pseudo / spread) ** 3)
            stretch = special.stdtrit(freedom, 1 - tail) / special.ndtri(1 - tail)
            return float(mass * pseudo + spread * stretch * _upper_quantile(skew, tail))

        below, above = half_width(-influences, -pulls.min()), half_width(influences, pulls.max())
        return Interval(self.mean, self.mean - below, self.mean + above)


def widest(estimate: float, intervals: Sequence[Interval]) -> Interval:
    """One that holds all of `intervals`, with `estimate` kept inside it."""
    low, high = min(each.low for each in intervals), max(each.high for each in intervals)
    return Interval(min(max(estimate, low), high), low, high)


def _upper_quantile(skew: float, tail: float) -> float:
    """Of the standardised gamma distribution with that skew, or the normal one's if further."""
    if skew < 1e-4:
        return float(special.ndtri(1 - tail))
    shape = 4 / skew**2
    return float((special.gammaincinv(shape, 1 - tail) - shape) / shape**0.5)


def _typical_weights(weights: np.ndarray) -> np.ndarray:
    """The positive one and the negative one. A side with less of the weight counts for less."""
    sides = np.maximum(weights, 0), np.minimum(weights, 0)
    total = max(sides[0].sum(), -sides[1].sum()) or 1
    return np.array([sides[0] @ sides[0], -sides[1] @ sides[1]]) / total
