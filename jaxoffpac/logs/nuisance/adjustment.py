"""Regression adjustment, without a penalty, for every named column and every label.

Both nuisances are regularised, so many weak confounders or rare labels leave a bias that none shows
alone. `balance` removes the imbalance that the weights leave in all of them. Over many steps, it
also balances a spline in the feature that the policy moves furthest.
"""

import numpy as np
from scipy import sparse

from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.data.design import Design
from jaxoffpac.logs.data.target import TargetPolicy
from jaxoffpac.logs.nuisance.balancing import (
    ONE_ROW,
    BalancedFunctions,
    FlowEquation,
    balance,
    indicators,
    scaled,
)
from jaxoffpac.logs.nuisance.critics import Critics
from jaxoffpac.logs.nuisance.cross_fitting import chunks
from jaxoffpac.logs.nuisance.drift import strongest_drift
from jaxoffpac.logs.nuisance.model_critics import standard_actions
from jaxoffpac.logs.nuisance.splines import Spline

# In rows. It only settles columns that are collinear.
RIDGE = 0.01
# If the adjustment has more coefficients than this share of the rows, its residuals say nothing.
MOST_LEVERAGE = 0.9


def regression_adjusted(decisions: Decisions, target: TargetPolicy, critics: Critics) -> Critics:
    if critics.tabular or has_known_weights(decisions):
        return critics
    return _following_drift(decisions, target, _for_columns(decisions, target, critics))


def _following_drift(decisions: Decisions, target: TargetPolicy, critics: Critics) -> Critics:
    """The weights, changed to give the feature that drifts most the visits that were counted."""
    drift = None if decisions.num_actions == 1 else strongest_drift(decisions, target, critics)
    critics = critics._replace(drift=drift)
    if not (drift and decisions.num_actions):
        return critics
    flow, spline = FlowEquation.of(decisions, critics), Spline.of(drift.column)
    flow = flow._replace(
        starts=drift.weights * critics.weights.sum(),
        discounts=np.zeros(len(decisions)),
        measure=flow.measure * critics.ratios,
    )
    found = balance(flow, BalancedFunctions(spline, spline), critics.td_errors, ONE_ROW)
    return critics._replace(weights=critics.weights + found.weights)


def _for_columns(decisions: Decisions, target: TargetPolicy, critics: Critics) -> Critics:
    """Q and the weights, corrected with slopes that the actions share."""
    if not (functions := named_functions(decisions, target, critics)):
        return critics
    flow = FlowEquation.of(decisions, critics)
    found = balance(flow, functions, critics.td_errors, RIDGE)
    rises, taken = (
        np.concatenate([features(part) @ found.coefficients for part in chunks(np.arange(size))])
        for features, size in (
            (functions.acting, len(critics.values)),
            (functions.logged, len(decisions)),
        )
    )
    leverage, noise = found.size / np.count_nonzero(flow.complete), critics.residuals
    if leverage < MOST_LEVERAGE:
        noise = (noise - found.explained) / np.sqrt(1 - leverage)
    return critics._replace(
        values=critics.values + rises,
        q_logged=critics.q_logged + taken,
        expected=critics.expected + rises[decisions.next_places],
        td_errors=critics.td_errors - found.explained,
        residuals=noise,
        weights=critics.weights + found.weights,
    )


def has_known_weights(decisions: Decisions) -> bool:
    """Whether the weights rest on no model, so that any imbalance is chance."""
    log = decisions.log
    is_whole = log.missing is None and log.censored is None
    return is_whole and decisions.is_short and decisions.propensities is not None


def named_functions(
    decisions: Decisions, target: TargetPolicy, critics: Critics
) -> BalancedFunctions | None:
    """The inputs, each label's indicator and the action.

    The flow equation balances its own basis, so it needs only the labels that it lacks, if any.
    """
    inputs = critics.design
    assert inputs is not None
    labels = [each for each in inputs.labels if each.is_capped or not decisions.is_marginalised]
    if decisions.is_marginalised and not labels:
        return None
    numbers = _numbers(inputs)[: 0 if decisions.is_marginalised else None]
    left = decisions.steps_left()
    logged, chosen = _actions(decisions, target)

    def features(places: np.ndarray, actions: sparse.csr_array) -> sparse.csr_array:
        dense = np.column_stack([np.ones(len(places)), inputs.table[places][:, numbers]])
        parts = [indicators(each.codes[places], each.size) for each in labels]
        states = sparse.csr_array(sparse.hstack([sparse.csr_array(dense), *parts], "csr"))
        # What a label adds at each step adds up over the steps that are left.
        states = states if decisions.is_short else scaled(states, left[places])
        return by_stage(
            decisions, sparse.csr_array(sparse.hstack([states, actions], "csr")), places
        )

    return BalancedFunctions(
        lambda rows: features(rows, logged[rows]), lambda places: features(places, chosen[places])
    )


def by_stage(
    decisions: Decisions, matrix: sparse.csr_array, places: np.ndarray
) -> sparse.csr_array:
    """With columns of its own for each of a few steps."""
    if not decisions.is_short or decisions.horizon is None:
        return matrix
    rows, width = matrix.shape  # pyright: ignore
    columns = matrix.indices + (width * decisions.steps[places]).repeat(np.diff(matrix.indptr))
    return sparse.csr_array(
        (matrix.data, columns, matrix.indptr), (rows, width * decisions.horizon)
    )


def _numbers(inputs: Design) -> np.ndarray:
    """The inputs that are no label's indicator."""
    labelled = [place for each in inputs.labels for place in each.inputs]
    return np.setdiff1d(np.arange(inputs.table.shape[1]), labelled)


def _actions(
    decisions: Decisions, target: TargetPolicy
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The log's actions at the rows, and the policy's at the places."""
    if not decisions.num_actions:
        taken, chosen = standard_actions(decisions, target)
        return sparse.csr_array(taken), sparse.csr_array(chosen)
    logged = indicators(decisions.actions, decisions.num_actions)
    as_logged = scaled(logged[decisions.owners], target.behaviour_share[target.index])
    return logged, sparse.csr_array(target.table)[target.index] + as_logged
