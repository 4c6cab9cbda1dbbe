"""What a policy's critics can show to be wrong with its estimate."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxoffpac.logs.encoding import crossed, feature_columns
from jaxoffpac.logs.learners.protocol import Choices, Critics, Three, effective_rows
from jaxoffpac.logs.log import Log
from jaxoffpac.logs.structure import Decisions, step_numbers
from jaxoffpac.logs.verdict.dependence import (
    Dependence,
    across_units,
    bands,
    commonest,
    dependence,
    strongest,
)
from jaxoffpac.logs.verdict.intervals import Interval
from jaxoffpac.logs.verdict.misfit import shared_misfit

UNCOVERED_SHARES = 0.01, 0.10
FEWEST_EFFECTIVE_ROWS = 30
FEWEST_UNITS = 3
DISAGREEMENT_WIDTHS, DISAGREEMENT_SHARE = 4, 0.05
HISTORY_CHANCE = 1e-3
# The share of the TD errors' variance that the past may explain. A model's own error, which
# tables lack, is tied to the state and so to the past too.
HISTORY_SHARES = {True: 0.01, False: 0.03}
DRIFT_CHANCE = 0.02
# In standard errors of the estimate, roughly.
DRIFT_BIAS = 0.25
WEIGHT_ERRORS, WEIGHT_TOLERANCE = 3.5, 0.1
MOST_TESTED = 12


def uncovered_limit(critics: Critics) -> float:
    return min(UNCOVERED_SHARES[0] + critics.coverage.usual, UNCOVERED_SHARES[1])


def critic_warnings(
    decisions: Decisions, choices: Choices, critics: Critics, value: Interval, three: Three | None
) -> list[str]:
    checks = (
        _support(decisions, critics),
        _divergence(decisions, critics, value, three),
        _history(decisions, critics),
        _drift(decisions, critics),
        shared_misfit(decisions, choices, critics, value),
        _weights(decisions, choices),
    )
    return [warning for check in checks for warning in check]


def _support(decisions: Decisions, critics: Critics) -> Iterator[str]:
    if (share := critics.coverage.uncovered) > uncovered_limit(critics):
        valued = "as if it acted like the log there" if critics.tabular else "by extrapolation"
        timed = critics.tabular and (decisions.horizon or 0) > 1
        advice = " If a time limit ends the episodes, mark them as truncated." * timed
        yield (
            f"{share:.1%} of the policy's decisions are actions or states that the evaluated rows "
            f"never show. They were valued {valued}. Log more of what the policy does.{advice}"
        )
    if (rows := effective_rows(critics.weights)) < FEWEST_EFFECTIVE_ROWS:
        yield (
            f"The estimate rests on about {rows:.0f} rows' worth of data, too few for its interval "
            "to hold. It needs a larger log, or a policy nearer to the logged one."
        )
    if (units := decisions.log.units.max() + 1) < FEWEST_UNITS:
        yield (
            f"An interval needs {FEWEST_UNITS} independent {decisions.log.unit_kind}, and there "
            f"are {units}. It needs a larger log, or a larger --holdout."
        )
    if not decisions.log.rewards.any():
        yield "Every evaluated reward is 0. If rewards are rare, the log is too small."


def _divergence(
    decisions: Decisions, critics: Critics, value: Interval, three: Three | None
) -> Iterator[str]:
    if not critics.converged:
        yield (
            f"The critics are unconverged after {critics.steps:,} steps. Raise --critic-steps, or "
            "lower gamma."
        )
    least, most = (float(each[0]) for each in decisions.possible_returns())
    width, rounding = value.high - value.low, 1e-6 * abs(value.estimate)
    # The ratio estimate is left out: it is noisy even where all is well.
    estimates = (value.estimate, *((three.direct, three.doubly_robust) if three else ()))
    slack = width / 2 + rounding
    if outside := [each for each in estimates if not least - slack <= each <= most + slack]:
        yield (
            f"An estimate of {outside[0]:.4g} lies outside the possible returns, {least:.4g} to "
            f"{most:.4g}, so the critics diverged. Lower gamma, or try --learner linear."
        )
    tolerated = max(DISAGREEMENT_WIDTHS * width, DISAGREEMENT_SHARE * abs(value.estimate)) + 1e-9
    if three and critics.markov and (gap := abs(three.direct - three.doubly_robust)) > tolerated:
        yield (
            f"Across folds, the direct and doubly robust estimates are {gap:.4g} apart, far more "
            "than the interval allows. Try another --learner."
        )


def _history(decisions: Decisions, critics: Critics) -> Iterator[str]:
    """In a Markov state, nothing before it can predict the TD error."""
    log, size = decisions.log, len(decisions)
    before = np.flatnonzero((decisions.ahead == np.arange(1, size + 1))[:-1])
    if not (critics.markov and decisions.gamma and len(before) and _vary(critics.errors, log)):
        return
    errors = critics.errors[before + 1]
    tests = {
        "the state or action before, so the state leaves out something that matters. Add what it "
        "needs of the past": strongest(dependence(errors, each) for each in _recent(log, before))
    }
    if log.num_episodes > 1:
        cause = "the episode's earlier actions. Add those, or what they changed,"
        units, groupings = log.units[before], _earlier(decisions, before)
        tests[cause] = strongest(across_units(errors, each, units) for each in groupings)
    if not decisions.horizon and log.fixed_starts is None and log.unit_kind != "blocks":
        steps = step_numbers(log)
        groupings = np.minimum(steps, 3), bands(steps, 6)
        cause = "the step of the episode. Mark time limits as truncated, or add the step"
        tests[cause] = strongest(dependence(critics.errors, each) for each in groupings)
    for cause, found in tests.items():
        if found.chance < HISTORY_CHANCE and found.share > HISTORY_SHARES[critics.tabular]:
            yield f"States are not Markov: outcomes depend on {cause} to --state or --features."
            return


def _recent(log: Log, before: np.ndarray) -> Iterator[np.ndarray]:
    """Ways to group the rows that follow those `before`, by their state and action."""
    actions = log.actions[before]
    yield from [actions] if actions.ndim == 1 else [bands(each, 3) for each in actions.T]
    if log.states.codes is not None:
        yield log.states.codes[before]
        if actions.ndim == 1:
            yield log.pairs[before]
    for column in feature_columns(log.schema, log.states)[:MOST_TESTED]:
        values = np.nan_to_num(column.values)
        if column.labels is None:
            # Its last value is much like its present one, but its change is not.
            yield bands(values[before] - values[before + 1], 3)
        else:
            yield values[before].astype(int)


def _earlier(decisions: Decisions, before: np.ndarray) -> Iterator[np.ndarray]:
    """Ways to group them by the episode's first action, and by all its actions so far.

    A horizon's last step is kept apart, since that is where a delayed reward usually falls.
    """
    log = decisions.log
    first = log.first_rows[log.episodes[before]]
    last = decisions.steps[before + 1] + 1 == decisions.horizon
    if decisions.num_actions:
        columns = [log.actions == action for action in commonest(log.actions)]
    else:
        columns = log.actions.T[:MOST_TESTED]
    for column in columns:
        centred = column - column.mean()
        totals = np.r_[0, np.cumsum(centred)]
        for summary in centred[first], totals[before + 1] - totals[first]:
            yield 2 * (summary > 0) + last


def _drift(decisions: Decisions, critics: Critics) -> Iterator[str]:
    """Time is a confounder if it moves both the actions and the outcomes."""
    log, known = decisions.log, critics.actions
    if decisions.propensities is not None or not _vary(critics.errors, log):
        return
    if decisions.num_actions:
        tested = commonest(log.actions)
        surprises = [(log.actions == a) - known.behaviour[known.rows, a] for a in tested]
    else:
        surprises = list(log.actions.T)
    orders = {"time": log.times, "the order of the rows": log.rows}
    for name, order in orders.items():
        if order is None or _is_sorted(log.rewards[np.argsort(order, kind="stable")]):
            continue
        outcomes, count = _over_time([critics.errors], order, log)
        actions = _over_time(surprises, order, log)[0]
        bias = (count * outcomes.share * actions.share) ** 0.5
        if max(outcomes.chance, actions.chance) < DRIFT_CHANCE and bias > DRIFT_BIAS:
            yield (
                f"Both the logged actions and their outcomes drift with {name}, so an action may "
                "get the credit for its period. Add the time, or whatever else changed, to "
                "--features, or name the logged probabilities with --propensity."
            )
            return


def _over_time(residuals: list[np.ndarray], order: np.ndarray, log: Log) -> tuple[Dependence, int]:
    """The strongest drift, and among how many pieces of evidence. A unit is one in each period."""
    cells = np.arange(len(log))
    periods = bands(order, 12)
    if log.unit_kind == "units":
        cells = crossed(log.units, periods)
    sizes = np.bincount(cells)
    periods = np.rint(np.bincount(cells, periods) / sizes).astype(int)
    sums = [np.bincount(cells, each - each.mean()) for each in residuals]
    groupings = periods, periods // 3, periods // 6
    return strongest(dependence(each, groups) for each in sums for groups in groupings), len(sizes)


def _weights(decisions: Decisions, choices: Choices) -> Iterator[str]:
    """Right propensities give any policy a mean weight of 1, and no action more than that."""
    if (chances := decisions.propensities) is None:
        return
    index, actions = choices.index[: len(decisions)], decisions.actions
    weights = choices.table[index, actions] / chances + 1 - choices.table.sum(1)[index]
    # A unit's rows may all share one draw of the action.
    units = decisions.log.units
    sizes, own = np.bincount(units), sparse.csr_array((1 / chances, (units, actions)))
    totals = sparse.hstack([sparse.csr_array(np.bincount(units, weights)[:, None]), own]).tocsr()
    means = totals.sum(0) / len(actions)
    squares = totals.power(2).sum(0) - 2 * means * (sizes @ totals) + means**2 * (sizes @ sizes)
    errors = np.sqrt(np.maximum(squares, 0)) / len(actions)
    excess = np.r_[abs(means[0] - 1), means[1:] - 1]
    if (wrong := excess > np.maximum(WEIGHT_ERRORS * errors, WEIGHT_TOLERANCE)).any():
        yield (
            f"Weights from the logged propensities average {means[wrong][0]:.2f}, not 1. They are "
            "stale, or not those of the logged action, or the log never does what the policy "
            "does. Leave out --propensity to have them estimated."
        )


def _vary(errors: np.ndarray, log: Log) -> bool:
    return bool(errors.std() > 1e-6 * log.rewards.std() > 0)


def _is_sorted(rewards: np.ndarray) -> bool:
    """Whether the rows were put in order of their outcome, perhaps within groups."""

    def turns(values: np.ndarray) -> int:
        changes = np.diff(values)
        return int(min(np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)))

    return turns(rewards) < 0.1 * turns(np.random.default_rng(0).permutation(rewards))
