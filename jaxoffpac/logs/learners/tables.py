"""Critics with one number for each state and action, and for each step of a fixed horizon.

A table is fitted to the very rows that it scores, since its effect on their errors is known.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxoffpac.errors import InputError
from jaxoffpac.logs.encoding import crossed
from jaxoffpac.logs.learners.empirical import EmpiricalModel, Rows, Solution, normalised
from jaxoffpac.logs.learners.protocol import (
    ActionValues,
    Choices,
    Coverage,
    Critics,
    Three,
    Weighting,
    dense_rows,
)
from jaxoffpac.logs.structure import Decisions

SUPPORT_BANDS = {"0": 0, "1": 1, "2-9": 2, "10-99": 10, "100-999": 100, "1,000+": 1_000}


class Cells(NamedTuple):
    """The states of a table: those of the log, divided by the step and by what the policy does."""

    rows: Rows
    probs: np.ndarray
    """(cells, A)."""
    places: np.ndarray
    """(P,): each one's cell."""

    @classmethod
    def of(cls, decisions: Decisions, choices: Choices) -> Self:
        log, cells = decisions.log, decisions.places.discrete()
        for division in (decisions.steps, choices.index * choices.is_shown):
            if division.any():
                cells = crossed(cells, division)
        index = np.zeros(cells.max() + 1, int)
        index[cells] = choices.index
        rows = Rows(
            (len(index), decisions.num_actions),
            cells[: len(log)],
            decisions.actions,
            log.rewards,
            cells[decisions.ahead],
            log.terminated,
            decisions.propensities,
        )
        return cls(rows, choices.table[index], cells)

    def masses(self, decisions: Decisions) -> np.ndarray:
        """(cells,): what each counts for as a start."""
        return np.bincount(
            self.places[decisions.starts], decisions.start_weights, self.rows.shape[0]
        )


@dataclasses.dataclass(frozen=True)
class Tables:
    steps: int
    """The most iterations that a solve may take."""

    def critics(self, decisions: Decisions, choices: Choices) -> Critics:
        cells = Cells.of(decisions, choices)
        rows, model = cells.rows, EmpiricalModel(cells.rows, decisions.gamma)
        found = model.solve(cells.probs, cells.masses(decisions), self.steps)
        weights = found.flow.ravel()[rows.pairs] * model.shares
        errors = found.td_errors(rows, model.gamma)
        # A row that returns to its state inflates its own weight, which would go with the row.
        loops = (rows.next_states == rows.states) & ~rows.terminated
        kept = 1 - loops * model.gamma * weights / np.maximum(found.visits[rows.states], 1e-300)
        noise, typical = _fresh_errors(rows, model, found, errors, kept)

        def contrasts(masses: sparse.csr_array) -> Iterator[Weighting]:
            for own in dense_rows(masses):
                here = np.bincount(rows.states, own, rows.shape[0])
                there = np.bincount(rows.next_states, own * decisions.discounts, rows.shape[0])
                flow, uncovered = found.flow_from(here - there)
                yield Weighting(
                    flow.ravel()[rows.pairs] * model.shares, typical * uncovered.ravel()
                )

        return Critics(
            "tables",
            found.values[cells.places],
            errors,
            weights,
            noise,
            (found.visits / np.maximum(model.counts.sum(1), 1))[rows.states],
            ActionValues(found.q, model.behaviour, rows.states),
            _coverage(model.counts, found),
            contrasts,
            # As if each unseen pair were known from one typical row.
            unseen=typical * found.uncovered.ravel(),
            markov=True,
            tabular=True,
            kept=kept,
            steps=found.steps,
            converged=found.converged,
        )

    def estimators(self, decisions: Decisions, choices: Choices, critics: Critics) -> Three | None:
        """Tables from some folds, scored on the others. On their own rows all three are equal."""
        cells, gamma = Cells.of(decisions, choices), decisions.gamma
        even = decisions.folds[: len(decisions)] % 2 == 0
        if even.all():
            return None
        halves = [cells.rows.select(half) for half in (even, ~even)]
        models = [EmpiricalModel(half, gamma) for half in halves]
        masses, estimates = cells.masses(decisions), []
        for model, scored, other in zip(models, halves[::-1], models[::-1], strict=True):
            try:
                found = model.solve(cells.probs, masses, self.steps)
            except InputError:  # Half of a tiny log may have no termination.
                return None
            # The ratio's denominator is the scored half's own d, and its total is kept.
            weights = normalised(found.flow.ravel()[scored.pairs] * other.shares) * found.flow.sum()
            direct, correction = found.values @ masses, weights @ found.td_errors(scored, gamma)
            estimates.append((direct, weights @ scored.rewards, direct + correction))
        return Three(*np.mean(estimates, 0).tolist())


def _fresh_errors(
    rows: Rows, model: EmpiricalModel, found: Solution, errors: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each row's error as if it had not been fitted, and the size of a typical row's.

    Fitted errors are too small: by a known factor where a pair has several rows, and wholly
    where it has one. Those are measured from their state's mean instead.
    """
    state_means = (model.behaviour * found.q).sum(1, keepdims=True)
    surprises = errors + (found.q - state_means).ravel()[rows.pairs]
    others = np.maximum(1 - model.shares, 1e-12)
    fresh = np.where(model.shares < 1, errors / np.sqrt(others), kept * surprises)
    return fresh, float(np.mean(surprises**2)) ** 0.5


def _coverage(counts: np.ndarray, found: Solution) -> Coverage:
    uncovered = min(float(found.uncovered.sum() / (found.visits.sum() or 1)), 1.0)
    bands = np.digitize(counts, list(SUPPORT_BANDS.values())).ravel() - 1
    logged, policy = (
        normalised(np.bincount(bands, mass.ravel(), len(SUPPORT_BANDS)))
        for mass in (counts, found.flow)
    )
    policy = np.r_[uncovered, (1 - uncovered) * policy[1:]]
    support = {"rows": [*SUPPORT_BANDS], "logged": logged.tolist(), "policy": policy.tolist()}
    # By Good and Turing, the logging policy itself would stray as often as a pair is lone.
    return Coverage(uncovered, float(logged[1]), support)
