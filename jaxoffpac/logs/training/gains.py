"""What each action would have been worth in each training row, by given critics."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxoffpac.logs.learners.protocol import Choices, Critics
from jaxoffpac.logs.learners.regressions import rare_actions
from jaxoffpac.logs.structure import Decisions, step_numbers
from jaxoffpac.logs.training.settings import Training

LARGEST_SHARE = 5.0
# A rare action's weight is capped as if it had this share of its overall frequency.
SMALLEST_CHANCE = 0.1


class Scores(NamedTuple):
    gains: np.ndarray
    """(N, A): Gamma, less the caution."""
    shares: np.ndarray
    """(N,): of mean 1."""
    folds: np.ndarray
    log_behaviour: np.ndarray
    """(N, A)."""

    @classmethod
    def of(
        cls, decisions: Decisions, choices: Choices, critics: Critics, settings: Training
    ) -> Self:
        """Gamma = Q + [a was taken] delta / mu, made cautious where the log is thin.

        The second term is Critic III's repair, which I and II lack. III has no Q to repair.
        """
        rows, actions = np.arange(len(decisions)), decisions.actions
        q, behaviour = (each[critics.actions.rows] for each in critics.actions[:2])
        counts, spread = np.bincount(actions, minlength=q.shape[1]), critics.errors.std()
        chances = logged_chances(decisions, critics)
        gains = q.copy()
        if settings.estimator == "DR":
            gains[rows, actions] += critics.errors / chances
        elif settings.estimator == "III":
            returns = _weighted_returns(decisions, choices, behaviour[rows, actions], chances)
            gains = np.full(q.shape, returns.mean())
            gains[rows, actions] += (returns - returns.mean()) / chances
        gains -= settings.caution * spread / np.sqrt(np.maximum(len(rows) * behaviour, 1))
        # An action without evidence is worse than any with it.
        barred = rare_actions(behaviour, actions) | (counts < settings.min_count)
        worst = np.where(barred, q.max(), q).min(1, keepdims=True) - 2 * (spread or np.ptp(q) or 1)
        visits = np.clip(critics.visits / np.abs(critics.visits).mean(), 0, LARGEST_SHARE)
        if settings.estimator == "II":  # Without a ratio, only the start states count.
            visits = 1.0 * (step_numbers(decisions.log) == 0)
        # Half of the weight stays on all rows alike, since they all inform a model.
        shares = (1 + visits / (visits.mean() or 1)) / 2
        folds = decisions.folds[: len(rows)]
        return cls(np.where(barred, worst, gains), shares, folds, np.log(behaviour + 1e-6))

    def means(self, groups: np.ndarray, size: int, left_out: int = -1) -> np.ndarray:
        """(size, A): the weighted mean gains in each group of rows."""
        shares = self.shares * (self.folds != left_out)
        members = sparse.csr_array((shares, (groups, np.arange(len(groups)))), (size, len(groups)))
        return members @ self.gains / np.maximum(members.sum(1), 1e-12)[:, None]


def logged_chances(decisions: Decisions, critics: Critics) -> np.ndarray:
    """(N,): mu of each row's action, kept away from 0."""
    actions, chances = decisions.actions, decisions.propensities
    if chances is None:
        chances = critics.actions.behaviour[critics.actions.rows, actions]
    return np.maximum(chances, SMALLEST_CHANCE * np.bincount(actions)[actions] / len(actions))


def _weighted_returns(
    decisions: Decisions, choices: Choices, modelled: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """(N,): each row's reward and its episode's later ones, weighted towards the policy."""
    log, index = decisions.log, choices.index[: len(decisions)]
    missing = choices.unspent[index]
    ratios = (choices.table[index, decisions.actions] + missing * modelled) / chances
    returns, steps = log.rewards.astype(float), step_numbers(log)
    for step in range(steps.max(), 0, -1):
        rows = np.flatnonzero(steps == step)
        returns[rows - 1] += decisions.gamma * ratios[rows] * returns[rows]
    return returns
