"""Whether both critics miss one pattern in the features, which neither can then make up for."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxoffpac.logs.encoding import crossed, feature_columns
from jaxoffpac.logs.learners.protocol import Choices, Critics
from jaxoffpac.logs.log import Log
from jaxoffpac.logs.structure import Decisions
from jaxoffpac.logs.verdict.dependence import bands, commonest, dependence, strongest
from jaxoffpac.logs.verdict.intervals import Interval

CHANCE = 0.05
# As a share of the interval's width: half a standard error.
BIAS = 1 / 8
MOST_FEATURES, MOST_CROSSED, MOST_ROWS = 24, 8, 100_000


def shared_misfit(
    decisions: Decisions, choices: Choices, critics: Critics, value: Interval
) -> Iterator[str]:
    log, known = decisions.log, critics.actions
    estimated = decisions.propensities is None and decisions.num_actions > 1
    if critics.tabular or decisions.horizon != 1 or not estimated:
        return
    rows = np.arange(0, len(log), -(-len(log) // MOST_ROWS))
    groupings, behaviour = list(_groupings(log, rows)), known.behaviour[known.rows[rows]]
    surprises = [(log.actions[rows] == a) - behaviour[:, a] for a in commonest(log.actions)]
    index = choices.index[rows]
    probs = choices.table[index] + choices.unspent[index, None] * behaviour
    for name, groups in groupings:
        if (
            dependence(critics.errors[rows], groups).chance * len(groupings) < CHANCE
            and strongest(dependence(each, groups) for each in surprises).chance < CHANCE
            and abs(_bias(log, critics, rows, probs, groups)) > BIAS * (value.high - value.low)
        ):
            yield (
                f"The models of the outcome and of the logged action both miss a pattern in "
                f"{name}, so an action may get the credit for it. Try another --learner, add "
                "that pattern as a feature, or name the logged probabilities with --propensity."
            )
            return


def _bias(
    log: Log, critics: Critics, rows: np.ndarray, probs: np.ndarray, groups: np.ndarray
) -> float:
    """How far the value would fall, were each action's weights to sum rightly in each group."""
    visits, weights = critics.visits[rows], critics.weights[rows]
    due = np.concatenate([np.bincount(groups, visits * each) for each in probs.T])
    cells = log.actions[rows] * (groups.max() + 1) + groups
    given, errors = (
        np.bincount(cells, each, len(due)) for each in (weights, weights * critics.errors[rows])
    )
    seen = given > 0
    return float((1 - due[seen] / given[seen]) @ errors[seen] / visits.sum())


def _groupings(log: Log, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Bands of each number, and of each two columns together."""
    coarse = []
    for column in feature_columns(log.schema, log.states)[:MOST_FEATURES]:
        values = np.nan_to_num(column.values[rows])
        coarse.append((column.name, bands(values, 3)))
        yield f"'{column.name}'", bands(values, 8)
    for (first, ours), (second, theirs) in itertools.combinations(coarse[:MOST_CROSSED], 2):
        yield f"'{first}' and '{second}' together", crossed(ours, theirs)
