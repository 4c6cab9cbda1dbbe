"""What a cross-fitted value's usual interval misses where actions are nearly tied.

Each fold's luck sways the policies that the other folds test, so their errors go together. With
two tied actions, the usual interval covers in 86% of logs.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse, special

from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.learning.scores import logged_chances
from jaxoffpac.logs.nuisance.critics import (
    Choices,
    Critics,
    Learner,
    Three,
    Weighting,
    dense_rows,
)

# How many times the variance of the scores between the folds' policies is added.
DISAGREEMENT = 2.0
# A lead of so many standard errors is still a tie.
TIE = 1.0
# The share of the gain's variance that is added rises with the log of the number of ties.
PER_TIE, MOST_FOR_TIES = 0.8, 1.6


@dataclasses.dataclass(frozen=True)
class Unstable:
    """A learner whose critics of `crossed` count its instability among their unseen errors."""

    learner: Learner
    crossed: Choices
    """At each place, the choice of the policy that did not see its fold."""
    by_fold: Sequence[Choices]

    def critics(self, decisions: Decisions, choices: Choices) -> Critics:
        critics = self.learner.critics(decisions, choices)
        if choices is not self.crossed:
            return critics
        swings = np.array([*_swings(decisions, critics, choices, self.by_fold)])

        def widened(unseen: np.ndarray, masses: np.ndarray) -> np.ndarray:
            by_unit = [np.bincount(decisions.log.units, masses * each) for each in swings]
            return np.append(unseen, np.linalg.norm(by_unit))

        def contrasts(masses: sparse.csr_array) -> Iterator[Weighting]:
            for found, own in zip(critics.contrasts(masses), dense_rows(masses), strict=True):
                yield Weighting(found.weights, widened(found.unseen, own))

        return critics._replace(unseen=widened(critics.unseen, critics.visits), contrasts=contrasts)

    def estimators(self, decisions: Decisions, choices: Choices, critics: Critics) -> Three | None:
        return self.learner.estimators(decisions, choices, critics)


def _swings(
    decisions: Decisions, critics: Critics, crossed: Choices, by_fold: Sequence[Choices]
) -> Iterator[np.ndarray]:
    """Each is (N,): a way in which the rows' scores could have been other than they are."""
    if not decisions.num_actions:  # Without other actions' scores, the worst is assumed.
        yield critics.noise
        return
    rows = np.arange(len(decisions))
    scores = critics.actions.q[critics.actions.rows]
    scores[rows, decisions.actions] += critics.noise / logged_chances(decisions, critics)
    earned = np.array([np.sum(each.table[each.index[rows]] * scores, 1) for each in by_fold])
    yield from (earned - earned.mean(0)) * (DISAGREEMENT / len(by_fold)) ** 0.5

    # The folds all agree on an action that was lucky enough, so its lead is looked at too.
    chosen = crossed.table.argmax(1)[crossed.index[rows]]
    leads = critics.visits[:, None] * (scores[rows, chosen, None] - scores)
    shares = np.zeros(decisions.num_actions)
    for action in np.unique(chosen):
        own = np.flatnonzero(chosen == action)
        units = sparse.csr_array(
            (np.ones(len(own)), (decisions.log.units[own], np.arange(len(own))))
        )
        rivals = np.delete(units @ leads[own], action, 1)
        clearness = np.abs(rivals.sum(0)) / (np.linalg.norm(rivals, axis=0) + 1e-300)
        upsets = special.ndtr(np.minimum(TIE - clearness, 0))
        shares[action] = min(PER_TIE * np.log1p(4 * upsets @ (1 - upsets)), MOST_FOR_TIES)
    ratios = critics.weights / np.where(critics.visits == 0, np.inf, critics.visits)
    yield np.sqrt(shares[chosen]) * (ratios - 1) * critics.noise
