"""One form of check: how far the value would move, were both nuisances corrected in a direction.

If Q is right, the move is noise, with a standard error of its own (Hausman, 1978). It counts as a
bias if it is beyond that noise, or if the TD errors clearly depend on the direction. A small bias
widens the intervals, and a large one takes the trust away.
"""

import dataclasses
import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxoffpac.logs.data.columns import Column, crossed
from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.inference import directions
from jaxoffpac.logs.inference.directions import MOST_SCREENED_ROWS, Direction, Errors, Nuisances
from jaxoffpac.logs.inference.score_tests import ScoreTest, bonferroni, group_test, trend_test
from jaxoffpac.logs.inference.scores import policy_value
from jaxoffpac.logs.nuisance.adjustment import regression_adjusted
from jaxoffpac.logs.nuisance.balancing import balance
from jaxoffpac.logs.nuisance.critics import Learner, TargetPolicy

# Each check's rate of false alarms, over all its directions.
LEVEL = 0.005
# The same for showing the critics more of the history. Within a horizon that costs only precision,
# but without one a count grows past all that the log shows.
HISTORY_LEVEL = 0.1
# In the estimate's standard errors: the least bias that counts, and the most that is trusted.
NEGLIGIBLE_BIAS, LARGEST_BIAS = 0.25, 2.0
# Where a direction is only a proxy for an unrecorded cause, its shift is part of the bias.
LARGEST_BY_PROXY = 0.5
# A direction is solved for only if the TD errors depend on it with a p-value below this.
SCREENING_LEVEL = 0.2
# In a large log, only the clearest are: so many rows in all, or one direction.
MOST_SOLVED_ROWS = 3_000_000
# In rows.
RIDGE = 1.0
MOST_REFITS, MOST_ADDED = 2, 3


class Check(NamedTuple):
    directions: Callable[[Nuisances], Iterable[Direction]]
    cause: str
    way_out: str
    largest: float = LARGEST_BIAS


CHECKS = (
    Check(
        directions.of_the_past,
        "States are not Markov: outcomes depend on {}",
        "Add what the state needs of the past to --state or --features, and mark time limits as "
        "truncated.",
    ),
    Check(
        directions.of_lasting_confounders,
        "Both the logged actions and their outcomes go with {}, as they would with a lasting cause "
        "that is not recorded",
        "Add that cause to --state or --features. If the actions were chosen by the past alone, "
        "add the past.",
        LARGEST_BY_PROXY,
    ),
    Check(
        directions.of_time,
        "Both the logged actions and their outcomes drift with {}",
        "Add the time, or whatever else changed, to --features, or name the logged probabilities "
        "with --propensity.",
        LARGEST_BY_PROXY,
    ),
    Check(
        directions.of_the_columns,
        "The models of the outcome and of the weights both miss a pattern in {}",
        "Try another --learner, add that pattern as a feature, or log more where the policy goes.",
    ),
)


class Bias(NamedTuple):
    direction: Direction
    shift: float
    """What the correction would add to the value."""
    share: float
    """Of the TD errors' variance, that which the direction explains."""


class Findings(NamedTuple):
    shifts: np.ndarray
    """Each check's largest bias, or 0."""
    warnings: list[str]


def checked(nuisances: Nuisances, standard_error: float) -> Findings:
    shifts, warnings, errors = np.zeros(len(CHECKS)), [], nuisances.errors
    for place, check in enumerate(CHECKS):
        found = biases(check.directions(nuisances), nuisances, errors, standard_error)
        if worst := max(found, key=lambda each: abs(each.shift), default=None):
            shifts[place] = worst.shift
            if abs(worst.shift) > check.largest * standard_error:
                moved = nuisances.decisions.log.sign * worst.shift
                warnings.append(
                    f"{check.cause.format(worst.direction.name)}. Allowing for that would move the "
                    f"value by about {moved:+.2g} or more. {check.way_out}"
                )
    return Findings(shifts, warnings)


def fitted(decisions: Decisions, target: TargetPolicy, learner: Learner) -> Nuisances:
    """Adjusted critics, which see as much of the history as would otherwise bias the value."""

    def fit(decisions: Decisions) -> Nuisances:
        critics = learner.critics(decisions, target)
        return Nuisances(decisions, target, regression_adjusted(decisions, target, critics))

    nuisances = markov = fit(decisions)
    for _ in range(MOST_REFITS):
        if not (needed := tuple(_needed_history(nuisances))):
            break
        decisions = dataclasses.replace(decisions, history=(*decisions.history, *needed))
        if (nuisances := fit(decisions)._replace(markov=markov)).critics.tabular:
            return markov  # A table has no room for it.
    return nuisances


def _needed_history(nuisances: Nuisances) -> Iterator[Column]:
    """Forward selection: of the summaries that imply a bias, the one that explains the most."""
    decisions, _, critics, _ = nuisances
    seen = {each.name for each in decisions.history}
    left = {each.name: each for each in directions.past_columns(nuisances) if each.name not in seen}
    if not left or not np.isfinite(critics.td_errors).all():
        return
    errors, level = nuisances.errors, HISTORY_LEVEL if decisions.horizon else LEVEL
    standard_error = policy_value(decisions, critics).standard_error(decisions.log.units)
    for _ in range(MOST_ADDED):
        proposed = directions.along([*left.values()], nuisances)
        if not (found := biases(proposed, nuisances, errors, standard_error, level)):
            return
        best = max(found, key=lambda each: each.share).direction
        errors = [_residuals(each, best, critics.ratios > 0) for each in errors]
        yield left.pop(best.name)


def _residuals(errors: np.ndarray, direction: Direction, is_own: np.ndarray) -> np.ndarray:
    """Less their trend and their groups' means, with the policy's own rows apart."""
    if (values := direction.values) is not None:
        errors = errors - np.polyval(np.polyfit(values.astype(float), errors, 1), values)
    groups = 1 * is_own if direction.groups is None else crossed(direction.groups, 1 * is_own)
    return errors - np.bincount(groups, errors)[groups] / np.bincount(groups)[groups]


def biases(
    proposed: Iterable[Direction],
    nuisances: Nuisances,
    usual: Errors,
    standard_error: float,
    level: float = LEVEL,
) -> list[Bias]:
    """The directions whose shift is neither noise nor negligible."""
    log = nuisances.decisions.log
    if not usual[0].std() > 1e-6 * log.rewards.std() > 0:
        return []
    stride = len(log) // MOST_SCREENED_ROWS + 1
    own, every = (
        np.flatnonzero(each)[::stride]
        for each in (nuisances.flow.measure, nuisances.critics.attrition.observed)
    )
    tried, candidates = 0, []

    def screened() -> Iterator[tuple[ScoreTest, Direction]]:
        nonlocal tried
        for direction in proposed if len(own) else ():
            tried, groups, values, tests = tried + 1, direction.groups, direction.values, []
            for each in direction.errors or usual:
                tests += [] if groups is None else [group_test(each[own], groups[own])]
                tests += [] if values is None else [trend_test(each[every], values[every])]
            found = bonferroni(tests) if tests else ScoreTest(SCREENING_LEVEL, 0)
            if found.p_value <= SCREENING_LEVEL:
                yield found, direction

    most = max(MOST_SOLVED_ROWS // len(log), 1)
    for found, direction in heapq.nsmallest(most, screened(), key=lambda each: each[0].p_value):
        errors = (direction.errors or usual)[0]
        changes, _, explained, size = balance(direction.flow, direction.functions, errors, RIDGE)
        if abs(shift := float(changes @ errors)) > NEGLIGIBLE_BIAS * standard_error:
            error = _standard_error(changes, errors - explained, log.units, size)
            p_value = 2 * special.stdtr(max(log.units.max(), 1), -abs(shift) / (error or 1e-300))
            if 2 * tried * min(p_value, found.p_value) < level:
                candidates.append(Bias(direction, shift, found.share))
    return candidates


def _standard_error(
    changes: np.ndarray, residuals: np.ndarray, units: np.ndarray, size: int
) -> float:
    """Clustered by unit, or pooled if that is larger, as where a few rows were fitted closely."""
    used = changes != 0
    clustered = np.sum(np.bincount(units, changes * residuals) ** 2)
    pooled = changes @ changes * np.mean(residuals[used] ** 2)
    freedom = used.sum() - size
    return float(max(clustered, pooled) * used.sum() / freedom) ** 0.5 if freedom > 0 else np.inf
