"""The directions of possible misspecification: functions of the past, time or a column."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxoffpac.logs.data.columns import Column, feature_columns
from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.data.thresholds import LEVEL, MOST_FITTED_ROWS
from jaxoffpac.logs.inference.score_tests import bands, bonferroni, clustered_group_test
from jaxoffpac.logs.nuisance.adjustment import by_stage, has_known_weights, named_functions
from jaxoffpac.logs.nuisance.balancing import BalancedFunctions, FlowEquation, scaled
from jaxoffpac.logs.nuisance.critics import arrivals
from jaxoffpac.logs.nuisance.history import is_of_actions
from jaxoffpac.logs.nuisance.model_critics import standard_actions
from jaxoffpac.logs.nuisance.nuisances import Errors, Nuisances
from jaxoffpac.logs.nuisance.splines import Spline

MOST_FEATURES, MOST_CROSSED = 24, 8


class Direction(NamedTuple):
    name: str
    flow: FlowEquation
    functions: BalancedFunctions
    groups: np.ndarray | None
    """(N,): rows that the functions treat alike, for a quick first look."""
    values: np.ndarray | None = None
    """(N,): a number along which the TD errors of all actions may have a trend."""
    errors: Errors | None = None
    """Those that it is tested on, if they are of other critics than the final ones."""


def _direction(name: str, spline: Spline, flow: FlowEquation, decisions: Decisions) -> Direction:
    """The functions may differ from step to step."""

    def features(places: np.ndarray) -> sparse.csr_array:
        matrix = spline(places)
        if decisions.horizon and not decisions.is_short and flow.discounts.any():
            return sparse.csr_array(sparse.hstack([matrix, scaled(matrix, left[places])], "csr"))
        return by_stage(decisions, matrix, places)

    left = decisions.steps_left() if flow.discounts.any() else np.empty(0)
    return Direction(
        name, flow, BalancedFunctions(features, features), spline.nearest[: len(decisions)]
    )


def along(columns: list[Column], nuisances: Nuisances) -> Iterator[Direction]:
    flow = nuisances.flow
    for column in columns:
        found = _direction(column.name, Spline.of(column), flow, nuisances.decisions)
        values = column.values[: len(flow.weights)]
        is_number = column.labels is None and not np.isnan(values).any()
        yield found._replace(values=values if is_number else None)


def of_the_past(nuisances: Nuisances) -> Iterator[Direction]:
    return along(nuisances.past, nuisances)


def of_lasting_confounders(nuisances: Nuisances) -> Iterator[Direction]:
    """Earlier actions that predict both the logged action and its outcome.

    That is the mark of a lasting unobserved confounder, of which the history is only a proxy.
    So it is judged on the critics that did not see the history, however well the later ones fit.
    """
    decisions, before = nuisances.decisions, nuisances.markov
    if before and decisions.num_actions and decisions.propensities is None:
        flow = _at_each_decision(before)
        for column in filter(is_of_actions, decisions.history):
            found = _direction(column.name, Spline.of(column), flow, decisions)
            if _predicts_actions(found, before):
                yield found._replace(errors=before.errors)


def _predicts_actions(direction: Direction, nuisances: Nuisances) -> bool:
    """Whether the logged actions depend on it, beyond what their model sees."""
    log, ratios = nuisances.decisions.log, nuisances.critics.ratios
    rows = np.arange(0, len(log), len(log) // MOST_FITTED_ROWS + 1)
    tested = [ratios] if nuisances.decisions.num_actions else list(log.actions.T)
    assert direction.groups is not None
    groups, units = direction.groups[rows], log.units[rows]
    found = (clustered_group_test(each[rows] - each[rows].mean(), groups, units) for each in tested)
    return bonferroni(found).p_value < LEVEL


def _at_each_decision(nuisances: Nuisances) -> FlowEquation:
    """The equation for a decision's own action, wherever the policy's visits are."""
    decisions, critics = nuisances.decisions, nuisances.critics
    reached = np.pad(critics.visits, (0, len(decisions.steps) - len(decisions)))
    if not decisions.num_actions:  # Their visits are of the action too.
        reached = arrivals(decisions, critics.weights * critics.attrition.staying)
    return nuisances.flow._replace(
        starts=reached, discounts=np.zeros(len(decisions)), complete=critics.attrition.observed
    )


def of_time(nuisances: Nuisances) -> Iterator[Direction]:
    decisions, log = nuisances.decisions, nuisances.decisions.log
    if decisions.propensities is not None:
        return
    flow = _at_each_decision(nuisances)
    for name, order in {"time": log.times, "the order of the rows": log.rows}.items():
        if order is not None and not _is_sorted(log.rewards[np.argsort(order, kind="stable")]):
            # A given start has no date, so it borrows that of any row.
            spread = np.arange(len(decisions.steps)) * 7919 % len(log)
            dates = order[np.where(decisions.owners >= 0, decisions.owners, spread)]
            found = _direction(name, Spline.of(Column(name, 1.0 * dates)), flow, decisions)
            if _predicts_actions(found, nuisances):
                yield found


def of_the_columns(nuisances: Nuisances) -> Iterator[Direction]:
    """Each feature, each two together, all at once, and nearness to a continuous action."""
    decisions, target, critics = nuisances.decisions, nuisances.target, nuisances.critics
    if critics.tabular or has_known_weights(decisions):
        return
    columns = feature_columns(decisions.log.schema, decisions.places)[:MOST_FEATURES]
    yield from along([each._replace(name=f"'{each.name}'") for each in columns], nuisances)
    flow, none = nuisances.flow, np.zeros(len(decisions.steps))
    coarse = [(each.name, bands(np.nan_to_num(each.values), 3)) for each in columns[:MOST_CROSSED]]
    for (first, ours), (second, theirs) in itertools.combinations(coarse, 2):
        name = f"'{first}' and '{second}' together"
        yield _direction(name, Spline(3 * ours + theirs, none, 10), flow, decisions)
    if len(decisions) <= MOST_FITTED_ROWS and (
        functions := named_functions(decisions, target, critics)
    ):
        name = "the named columns together"
        yield Direction(name, flow, _for_own_actions(functions, nuisances), None)
    if not decisions.num_actions:
        taken, chosen = standard_actions(decisions, target)
        name = "the actions nearest to the policy's"
        distances = np.linalg.norm(taken - chosen[: len(taken)], axis=1)
        spline = Spline.of(Column(name, distances))
        logged = _direction(name, spline, flow, decisions)
        # The policy's own action is as near as the nearest row's.
        nearest = _direction(name, Spline(none.astype(int), none, spline.width), flow, decisions)
        yield logged._replace(functions=logged.functions._replace(acting=nearest.functions.acting))


def _for_own_actions(functions: BalancedFunctions, nuisances: Nuisances) -> BalancedFunctions:
    """Times the policy's probability of the action, for slopes that the other actions lack."""
    decisions, table, index = nuisances.decisions, nuisances.target.table, nuisances.target.index
    if not decisions.num_actions:
        return functions
    own, usual = table[index[: len(decisions)], decisions.actions], np.sum(table**2, 1)[index]
    return BalancedFunctions(
        lambda rows: scaled(functions.logged(rows), own[rows]),
        lambda places: scaled(functions.acting(places), usual[places]),
    )


def _is_sorted(rewards: np.ndarray) -> bool:
    """Whether the rows were put in order of their outcome, perhaps within groups."""

    def turns(values: np.ndarray) -> int:
        changes = np.diff(values)
        return int(min(np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)))

    return turns(rewards) < 0.1 * turns(np.random.default_rng(0).permutation(rewards))
