"""The doubly robust value, from any learner's critics: J = E[Qbar(s0)] + sum of weight * delta."""

import dataclasses

import numpy as np

from jaxoffpac.logs.learners.protocol import Choices, Critics, Learner
from jaxoffpac.logs.log import Log
from jaxoffpac.logs.structure import Decisions, step_numbers
from jaxoffpac.logs.verdict.intervals import Estimate

# Rewards with no more values than this are taken to have shown their whole range.
FEW_REWARDS = 10


def policy_value(
    decisions: Decisions, critics: Critics, earned: np.ndarray | None = None
) -> Estimate:
    """The value from the starts, on top of whatever was `earned` before each, (M,)."""
    count = len(decisions.starts)
    per_start = count * decisions.start_weights * critics.values[decisions.starts]
    per_start += 0 if earned is None else earned
    correction, sizes = critics.weights @ critics.errors, np.abs(critics.weights)
    influence = critics.weights * critics.noise - correction * sizes / (sizes.sum() or 1)
    if decisions.log.fixed_starts is None:
        influence[decisions.log.first_rows] += (per_start - per_start.mean()) / count
    mean = float(per_start.mean() + correction)
    return Estimate(mean, influence, critics.kept * critics.weights, critics.unseen_variance)


def logging_critics(decisions: Decisions, learner: Learner) -> Critics:
    return learner.critics(decisions.as_logged(), Choices.everywhere(decisions, np.ones(1)))


def has_returns(log: Log) -> bool:
    """Whether the log has two or more episodes from the start states."""
    return log.fixed_starts is None and log.num_episodes > 1


def logged_value(decisions: Decisions, learner: Learner) -> Estimate:
    """The mean logged return, with what truncation cut off filled in by the logging policy.

    Without returns to average, it is that policy's estimated value.
    """
    log = decisions.log
    if not has_returns(log):
        return policy_value(decisions, logging_critics(decisions, learner))
    count, last = log.num_episodes, np.append(log.first_rows[1:], len(log)) - 1
    discounts = decisions.gamma ** step_numbers(log)
    returns = np.bincount(log.episodes, discounts * log.rewards)
    remaining = (discounts * decisions.discounts)[last]
    if not remaining.any():
        influence = np.zeros(len(log))
        influence[log.first_rows] = (returns - returns.mean()) / count
        return Estimate(float(returns.mean()), influence, discounts / count)
    cuts = dataclasses.replace(
        decisions, starts=decisions.ahead[last], start_weights=remaining / count
    )
    completed = policy_value(cuts, logging_critics(cuts, learner), returns)
    return completed._replace(weights=completed.weights + discounts / count)


def extreme_surprises(whole: Log, log: Log, errors: np.ndarray) -> tuple[float, float]:
    """The worst and the best surprise of one row of `log`, by all that the `whole` log shows."""
    least, most = whole.rewards.min(), whole.rewards.max()
    below = min(errors.min(), 0) + least - log.rewards.min()
    above = max(errors.max(), 0) + most - log.rewards.max()
    if has_few_rewards(whole):
        # An action that has always paid the same might yet pay what another has.
        mean = log.rewards.mean()
        return min(below, least - mean), max(above, most - mean)
    return below, above


def has_few_rewards(log: Log) -> bool:
    return len(np.unique(log.rewards)) <= FEW_REWARDS
