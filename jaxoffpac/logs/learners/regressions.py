"""Critics that pool across states: cross-fitted models of outcomes and of the logging policy."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from jaxoffpac.errors import InputError
from jaxoffpac.logs.learners.bases import Basis
from jaxoffpac.logs.learners.behaviour import log_loss, tempered
from jaxoffpac.logs.learners.flows import Flows, solve_flows
from jaxoffpac.logs.learners.folds import Candidate, Memory, Sample, cross_fit
from jaxoffpac.logs.learners.inputs import Inputs, inputs_of
from jaxoffpac.logs.learners.protocol import (
    ActionValues,
    Choices,
    Coverage,
    Critics,
    Three,
    Weighting,
    ahead_of,
    dense_rows,
    effective_rows,
)
from jaxoffpac.logs.structure import Decisions

MOST_CELLS = 2 * 10**8
# An action is uncovered where the log gives it less than this share of its overall frequency,
RARE_SHARE = 0.04
# or where it lies this many standard deviations from what the log would have taken.
FAR = 3.0
NEAR_SHARES, FEWEST_NEAR, MISS_ERRORS = (0.02, 0.05, 0.1), 20, 2.5


@dataclasses.dataclass(frozen=True)
class Regressions:
    outcomes: Sequence[Candidate]
    behaviours: Sequence[Candidate]
    basis: Callable[[Inputs, float], Basis]
    """For a long horizon."""
    steps: int
    converged: bool
    memory: Memory = dataclasses.field(default_factory=Memory)
    """The fits that no policy changes: of the logging policy, and of the last step's rewards."""

    def critics(self, decisions: Decisions, choices: Choices) -> Critics:
        if len(decisions.steps) * decisions.num_actions > MOST_CELLS:
            raise InputError(
                f"{len(decisions):,} rows by {decisions.num_actions:,} actions is past the limit "
                f"of {MOST_CELLS:,} for critics other than tables. Use a sample of the units."
            )
        inputs = inputs_of(decisions, choices)
        if not decisions.num_actions:
            return self._continuous(decisions, inputs, choices.table[choices.index])
        rows, actions = np.arange(len(decisions)), decisions.actions
        behaviour = self._behaviour(decisions, inputs.table)
        given = choices.table[choices.index]
        missing = choices.unspent[choices.index]
        probs = given + missing[:, None] * behaviour
        chances = decisions.propensities
        ratios = probs[rows, actions] / (behaviour[rows, actions] if chances is None else chances)
        if decisions.short:
            name, q = self._backwards(decisions, inputs.table, probs)
            visits = _products(decisions, ratios, (decisions.steps == 0) / len(decisions.starts))
            visits_from = functools.partial(_each_products, decisions, ratios)
        else:
            name, q, (_, _, visits, visits_from) = self._flowing(decisions, inputs, ratios)

        def reweighed(masses: sparse.csr_array) -> Iterator[np.ndarray]:
            # A group's own rows need no basis, which would blur its edges.
            onward = visits_from(ahead_of(decisions, masses.multiply(ratios - 1).tocsr()))
            return (
                (own + later) * ratios
                for own, later in zip(dense_rows(masses), onward, strict=True)
            )

        rare = rare_actions(behaviour[rows], actions)
        strays = np.sum(rare * given[rows], 1) + missing[rows]
        coverage = Coverage(_share(strays, visits), float(rare[rows, actions].mean()))
        found = ActionValues(q, behaviour, rows)
        values = np.sum(probs * q, 1)
        return self._critics(
            decisions, name, values, q[rows, actions], visits, ratios, found, coverage, reweighed
        )

    def estimators(self, decisions: Decisions, choices: Choices, critics: Critics) -> Three:
        direct = float(decisions.start_weights @ critics.values[decisions.starts])
        ratio, correction = (
            critics.weights @ decisions.log.rewards,
            critics.weights @ critics.errors,
        )
        return Three(direct, float(ratio), direct + float(correction))

    def _behaviour(self, decisions: Decisions, inputs: np.ndarray) -> np.ndarray:
        """(P, A). Each of a few steps has a model of its own."""
        behaviour, size = np.ones((len(inputs), decisions.num_actions)), len(decisions)
        if decisions.num_actions > 1:
            stages = decisions.steps * decisions.short
            for stage in np.unique(stages):
                places = stages == stage
                actions = decisions.actions[places[:size]]
                sample = Sample(inputs[places], actions, actions, decisions.num_actions)
                found = self.memory.cross_fit(
                    self.behaviours, sample, decisions.folds[places], log_loss
                )
                behaviour[places] = tempered(found.predictions, actions)
        return behaviour

    def _backwards(
        self, decisions: Decisions, inputs: np.ndarray, probs: np.ndarray
    ) -> tuple[str, np.ndarray]:
        """Q, one step at a time from the last."""
        q, values, names = np.zeros(probs.shape), np.zeros(len(probs)), []
        least, most = decisions.possible_returns()
        for step in np.unique(decisions.steps)[::-1]:
            rows = decisions.steps == step
            targets = decisions.log.rewards + decisions.discounts * values[decisions.ahead]
            sample = Sample(
                inputs[rows], decisions.actions[rows], targets[rows], decisions.num_actions
            )
            fit = cross_fit if names else self.memory.cross_fit
            found = fit(self.outcomes, sample, decisions.folds[rows])
            q[rows] = np.clip(found.predictions, least[step], most[step])
            values[rows] = np.sum(probs[rows] * q[rows], 1)
            names.append(found.name)
        return " and ".join(sorted(set(names))), q

    def _flowing(
        self, decisions: Decisions, inputs: Inputs, ratios: np.ndarray
    ) -> tuple[str, np.ndarray, Flows]:
        """Q as a state's value on the basis, plus a model of each action's advantage over it."""
        flows = solve_flows(
            decisions, self.basis(inputs, effective_rows(ratios)), inputs, inputs, ratios
        )
        targets = decisions.log.rewards + decisions.discounts * flows.values[decisions.ahead]
        surprises = targets - flows.logged_values
        sample = Sample(inputs.table, decisions.actions, surprises, decisions.num_actions)
        # With one action there is no advantage to find.
        candidates = self.outcomes[: None if decisions.num_actions > 1 else 1]
        found = cross_fit(candidates, sample, decisions.folds)
        return found.name, _possible(decisions, flows.values[:, None] + found.predictions), flows

    def _continuous(self, decisions: Decisions, inputs: Inputs, chosen: np.ndarray) -> Critics:
        """The action is one more input, so the flow equation weighs it along with the state."""
        size, folds, taken = len(decisions), decisions.folds, decisions.actions
        centre, spread = taken.mean(0), np.where(np.ptp(taken, axis=0) > 0, taken.std(0), 1)
        taken, chosen = (taken - centre) / spread, (chosen - centre) / spread
        numeric = np.r_[inputs.numeric, np.ones(len(centre), bool)]
        logged = Inputs(np.hstack([inputs.table[:size], taken]), numeric, inputs.clocks)
        acting = Inputs(np.hstack([inputs.table, chosen]), numeric, inputs.clocks)
        ones, zeros = np.ones(size), np.zeros(size, int)
        basis = self.basis(logged, size)
        q, values, visits, visits_from = solve_flows(decisions, basis, logged, acting, ones)

        def reweighed(masses: sparse.csr_array) -> np.ndarray:
            return visits_from(
                masses @ sparse.eye_array(size, len(folds)) - ahead_of(decisions, masses)
            )

        surprises = decisions.log.rewards + decisions.discounts * values[decisions.ahead] - q
        sample = Sample(np.vstack([logged.table, acting.table]), zeros, surprises, 1)
        found = cross_fit(self.outcomes, sample, np.r_[folds[:size], folds])
        q = _possible(decisions, q[:, None] + found.predictions[:size])
        values = _possible(decisions, values[:, None] + found.predictions[size:])[:, 0]

        far = np.zeros((2, size), bool)
        for logged_part, chosen_part in zip(taken.T, chosen[:size].T, strict=True):
            sample = Sample(inputs.table[:size], zeros, logged_part, 1)
            usual = cross_fit(self.outcomes, sample, folds[:size]).predictions[:, 0]
            far |= np.abs([chosen_part - usual, logged_part - usual]) > FAR * np.std(
                logged_part - usual
            )
        coverage = Coverage(_share(far[0], visits), float(far[1].mean()))
        actions = ActionValues(q, ones[:, None], np.arange(size))
        critics = self._critics(
            decisions, found.name, values, q[:, 0], visits, ones, actions, coverage, reweighed
        )
        missed = _local_miss(critics.errors, np.linalg.norm(taken - chosen[:size], axis=1))

        def widened(weights: np.ndarray, unseen: np.ndarray) -> Weighting:
            return Weighting(weights, np.append(unseen, missed * weights.sum()))

        return critics._replace(
            unseen=widened(visits, critics.unseen).unseen,
            contrasts=lambda masses: (widened(*each) for each in critics.contrasts(masses)),
        )

    def _critics(
        self,
        decisions: Decisions,
        name: str,
        values: np.ndarray,
        q: np.ndarray,
        visits: np.ndarray,
        ratios: np.ndarray,
        actions: ActionValues,
        coverage: Coverage,
        reweighed: Callable[[sparse.csr_array], Iterable[np.ndarray]],
    ) -> Critics:
        errors = decisions.log.rewards + decisions.discounts * values[decisions.ahead] - q
        on_basis = not (decisions.short and decisions.num_actions)

        def weighting(weights: np.ndarray) -> Weighting:
            # The bias that two approximate critics share shows in no row. Their quarrel stands in.
            return Weighting(weights, on_basis * np.array([weights @ errors / 2**0.5]))

        return Critics(
            name,
            values,
            errors,
            visits * ratios,
            errors,
            visits,
            actions,
            coverage,
            lambda masses: map(weighting, reweighed(masses)),
            unseen=weighting(visits * ratios).unseen,
            markov=on_basis,
            steps=self.steps,
            converged=self.converged,
        )


def rare_actions(behaviour: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """(N, A): the actions that the log as good as never takes in a row's state."""
    counts = np.bincount(actions, minlength=behaviour.shape[1])
    return (behaviour < RARE_SHARE * counts / len(actions)) | (counts == 0)


def _products(decisions: Decisions, ratios: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """(N,): each row's mass, and those of its earlier steps times the discounted ratios since."""
    visits = masses.copy()
    for step in range(1, decisions.steps.max() + 1):
        rows = np.flatnonzero(decisions.steps == step)
        visits[rows] += decisions.gamma * visits[rows - 1] * ratios[rows - 1]
    return visits


def _each_products(
    decisions: Decisions, ratios: np.ndarray, masses: sparse.csr_array
) -> Iterator[np.ndarray]:
    return (_products(decisions, ratios, each) for each in dense_rows(masses))


def _local_miss(errors: np.ndarray, distances: np.ndarray) -> float:
    """The mean error of the rows nearest to the policy's action, where that is clearly not 0.

    It shows a peak or a step that the critics have smoothed away.
    """
    nearest = errors[np.argsort(distances)]
    samples = (nearest[: max(int(share * len(errors)), FEWEST_NEAR)] for share in NEAR_SHARES)
    clear = (
        each for each in samples if abs(each.mean()) * len(each) ** 0.5 > MISS_ERRORS * each.std()
    )
    return max((float(each.mean()) for each in clear), key=abs, default=0.0)


def _possible(decisions: Decisions, q: np.ndarray) -> np.ndarray:
    least, most = (each[decisions.steps[: len(q)], None] for each in decisions.possible_returns())
    return np.clip(q, least, most)


def _share(flags: np.ndarray, visits: np.ndarray) -> float:
    visits = np.maximum(visits, 0)
    return float(flags @ visits / (visits.sum() or 1))
