"""Testing what was learned on rows that it did not see: held-out ones, or each fold in turn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxoffpac.logs.data.columns import crossed
from jaxoffpac.logs.data.decisions import FOLDS, Decisions
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.diagnostics.findings import Appraisal, Baseline, appraise
from jaxoffpac.logs.learning.selection_variance import SelectionVariance
from jaxoffpac.logs.learning.settings import Learned
from jaxoffpac.logs.nuisance.critics import Learner, TargetPolicy
from jaxoffpac.logs.nuisance.selection import LearnerChoice, choose_learner
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.policies.targets import acting

Pick = Callable[[Learned], Policy]
"""The learned policy, or one of its alternatives."""


class Design(Protocol):
    """Which training is tested on which rows."""

    @property
    def decisions(self) -> Decisions: ...

    def tested(self, pick: Pick) -> tuple[TargetPolicy, Callable[[Learner], Learner]]:
        """The choices on `decisions`, and how a learner must be adapted to value them."""
        ...


class HeldOut(NamedTuple):
    decisions: Decisions
    learned: Learned

    def tested(self, pick: Pick) -> tuple[TargetPolicy, Callable[[Learner], Learner]]:
        return acting(pick(self.learned), self.decisions).target, lambda learner: learner


class CrossFitted(NamedTuple):
    decisions: Decisions
    without: Sequence[Learned]
    """What was learned without each of the folds by which the critics are cross-fitted too."""

    @classmethod
    def of(cls, decisions: Decisions, learn: Callable[[Log], Learned]) -> Self:
        log, folds = decisions.log, decisions.folds[: len(decisions)]
        return cls(decisions, [learn(log.subset(folds != fold)) for fold in range(FOLDS)])

    def tested(self, pick: Pick) -> tuple[TargetPolicy, Callable[[Learner], Learner]]:
        decisions = self.decisions
        by_fold = [acting(pick(each), decisions).target for each in self.without]
        starts = np.cumsum([0, *(len(each.table) for each in by_fold)])
        index = np.choose(decisions.folds, [each.index for each in by_fold])
        index, table = index + starts[decisions.folds], np.vstack([each.table for each in by_fold])
        if decisions.log.schema.features or not decisions.num_actions:
            used, index = np.unique(index, return_inverse=True)
            target = TargetPolicy(table[used], index)
        else:
            target = _by_state(decisions.places.discrete(), TargetPolicy(table, index))
        return target, lambda learner: SelectionVariance(learner, target, by_fold)


def _by_state(states: np.ndarray, target: TargetPolicy) -> TargetPolicy:
    """For a table of critics, in which the folds that act nearly alike in a state share a cell."""
    kinds = np.unique(np.round(2 * target.table), axis=0, return_inverse=True)[1].ravel()
    cells = crossed(states, kinds[target.index])
    _, first, counts = np.unique(
        crossed(cells, target.index), return_index=True, return_counts=True
    )
    table = np.zeros((cells.max() + 1, target.table.shape[1]))
    np.add.at(table, cells[first], counts[:, None] * target.table[target.index[first]])
    return TargetPolicy(table / np.bincount(cells)[:, None], cells, reads_unnamed=True)


@dataclasses.dataclass
class Trial:
    """Values the learned policy and its alternatives with one learner."""

    whole: Log
    design: Design
    wanted: LearnerChoice
    steps: int

    def appraisal(self, pick: Pick) -> Appraisal:
        target, adapted = self.design.tested(pick)
        learner, decisions = adapted(self._baseline.learner), self.design.decisions
        return appraise(self.whole, decisions, target, learner, baseline=self._baseline)

    @property
    def learner(self) -> Learner:
        return self._baseline.learner

    def alternative(self, place: int) -> Appraisal:
        return self.appraisal(lambda learned: learned.alternatives[place])

    @functools.cached_property
    def _baseline(self) -> Baseline:
        decisions, target = self.design.decisions, self.design.tested(lambda own: own.policy)[0]
        learner = choose_learner(self.wanted, decisions, target, self.steps)
        return Baseline(self.whole, decisions, learner)
