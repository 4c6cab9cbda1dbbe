"""Paired differences between policies, each by itself and all together."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from jaxoffpac.logs.diagnostics.findings import Appraisal
from jaxoffpac.logs.inference.intervals import TAIL, Estimate, Interval, widest
from jaxoffpac.logs.nuisance.critics import TargetPolicy


class Difference(NamedTuple):
    """The first policy's value minus the second's."""

    first: str
    second: str
    estimate: float
    low: float
    high: float
    joint_low: float
    """With `joint_high`, an interval that holds for all differences at once (Bonferroni's)."""
    joint_high: float
    better: str | None
    """The policy that the joint interval shows to be better, if both estimates are trusted."""

    @property
    def interval(self) -> Interval:
        return Interval(self.estimate, self.low, self.high)

    @property
    def joint(self) -> Interval:
        return Interval(self.estimate, self.joint_low, self.joint_high)

    @property
    def is_nil(self) -> bool:
        """Whether the two act alike, or have the same score in every row."""
        return self.low == self.high == 0

    def swapped(self) -> "Difference":
        first, second, estimate, low, high, joint_low, joint_high, better = self
        return Difference(second, first, -estimate, -high, -low, -joint_high, -joint_low, better)


class Compared(NamedTuple):
    """As much of a policy's appraisal as its differences need."""

    value: Estimate
    """With the mean that its report shows."""
    acts: np.ndarray
    """(P,): a number that stands for what it does at each place."""
    cells: np.ndarray
    """(N,): each row's state, as its critics divide them."""
    unseen: np.ndarray
    extremes: tuple[float, float]
    trusted: bool
    joint_gain: Interval

    @classmethod
    def of(
        cls, appraisal: Appraisal, target: TargetPolicy, units: np.ndarray, compared: int
    ) -> Self:
        report, value, leads, critics, extremes = appraisal
        assert report.value
        assert report.gain
        gains = [each.interval(units, extremes, TAIL / compared) for each in leads]
        joint_gain = widest(report.gain.estimate, gains)
        shown = value._replace(mean=report.value.estimate)
        acts = target.table @ np.random.default_rng(0).random(target.table.shape[1])
        cells, unseen = critics.actions.rows, critics.extra_errors
        return cls(shown, acts[target.index], cells, unseen, extremes, report.trusted, joint_gain)


def leader_of(compared: Mapping[str, Compared]) -> str:
    """The highest estimate among those that are trusted, if any is."""
    return max(compared, key=lambda name: (compared[name].trusted, compared[name].value.mean))


def differences_of(
    compared: Mapping[str, Compared], units: np.ndarray, rounding: float
) -> list[Difference]:
    """For each two, in the order given. Up to `rounding`, a difference is none."""
    pairs, found = list(itertools.combinations(compared.items(), 2)), []
    for (first, one), (second, other) in pairs:
        paired = one.value.minus(other.value)
        if one.unseen.shape == other.unseen.shape and np.array_equal(one.cells, other.cells):
            paired = paired._replace(extra_variance=float(np.sum((one.unseen - other.unseen) ** 2)))
        both = *one.extremes, *other.extremes
        alone, joint = (
            paired.interval(units, (min(both), max(both)), TAIL / n) for n in (1, len(pairs))
        )
        # Two that act alike are worth the same, even if their critics differ.
        if np.array_equal(one.acts, other.acts) or max(map(abs, alone)) <= rounding:
            alone = joint = Interval(0.0, 0.0, 0.0)
        better = first if joint.low > rounding else second if joint.high < -rounding else None
        trusted = one.trusted and other.trusted
        found.append(Difference(first, second, *alone, *joint[1:], better if trusted else None))
    return found
