"""The return that the log itself earned, had no reward been missing and no episode been cut."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxoffpac.logs.data.decisions import Decisions, step_numbers
from jaxoffpac.logs.inference.bias import fitted
from jaxoffpac.logs.inference.intervals import Estimate
from jaxoffpac.logs.inference.scores import correction, has_returns, policy_value
from jaxoffpac.logs.nuisance.adjustment import regression_adjusted
from jaxoffpac.logs.nuisance.critics import Critics, Learner, TargetPolicy


def logging_critics(decisions: Decisions, learner: Learner) -> Critics:
    """Of the logging policy, valued like any other. Its past matters only where rows are lost."""
    own, target = decisions.as_logged(), TargetPolicy.everywhere(decisions, np.ones(1))
    if _is_whole(decisions):
        return regression_adjusted(own, target, learner.critics(own, target))
    return fitted(own, target, learner).critics


def _is_whole(decisions: Decisions) -> bool:
    return decisions.log.missing is None and not (decisions.gamma and decisions.log.cut.any())


def logged_value(
    decisions: Decisions, learner: Learner, critics: Callable[[], Critics]
) -> Estimate:
    """The mean logged return, completed by the logging policy's `critics` where it must be.

    Without returns to average, it is that policy's estimated value.
    """
    log, discounts = decisions.log, decisions.gamma ** step_numbers(decisions.log)
    is_whole = _is_whole(decisions)
    if not has_returns(log) or (decisions.is_short and not is_whole):
        return policy_value(decisions, critics())
    masses = discounts * decisions.start_weights[log.episodes]
    if is_whole:
        return _mean_of(decisions, masses * log.rewards, masses)
    attrition = critics().attrition
    earned, remaining = masses * attrition.rewards, masses * decisions.discounts * log.cut
    if not remaining.any():
        return _mean_of(decisions, earned, masses * attrition.observed)
    # Those who stayed stand in for the censored, by their inverse weights.
    censored = remaining * (attrition.staying == 0)
    lent = np.maximum(attrition.staying - 1, 0) * (masses if decisions.horizon else log.masses)
    lent *= censored.sum() / (lent.sum() or 1)
    onward = remaining - censored + lent
    starts = np.flatnonzero(onward)
    if not len(starts):
        return policy_value(decisions, critics())
    cuts = dataclasses.replace(
        decisions, starts=decisions.next_places[starts], start_weights=onward[starts]
    )
    later = logging_critics(cuts, learner)
    earned += onward * later.values[decisions.next_places] + (censored - lent) * later.expected
    return _mean_of(decisions, earned, masses * attrition.observed).plus(correction(later))


def _mean_of(decisions: Decisions, earned: np.ndarray, weights: np.ndarray) -> Estimate:
    """The sum of what the rows `earned`, which is a weighted mean over the episodes."""
    influence, mean = earned.copy(), float(earned.sum())
    influence[decisions.log.first_rows] -= mean * decisions.start_weights
    return Estimate(mean, influence, weights)
