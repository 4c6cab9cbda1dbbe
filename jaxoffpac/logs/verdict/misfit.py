"""Whether both critics miss one pattern in the features, which neither can then make up for."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxoffpac.logs.encoding import crossed, feature_columns
from jaxoffpac.logs.learners.protocol import Critics
from jaxoffpac.logs.log import Log
from jaxoffpac.logs.structure import Decisions
from jaxoffpac.logs.verdict.dependence import bands, commonest, dependence
from jaxoffpac.logs.verdict.intervals import Interval

CHANCE = 0.05
# As a share of the interval's width: half a standard error.
BIAS = 1 / 8
MOST_FEATURES, MOST_CROSSED, MOST_ROWS = 24, 8, 100_000


def shared_misfit(decisions: Decisions, critics: Critics, value: Interval) -> Iterator[str]:
    log, known = decisions.log, critics.actions
    estimated = decisions.propensities is None and decisions.num_actions > 1
    if critics.tabular or decisions.horizon != 1 or not estimated:
        return
    rows = slice(None, None, -(-len(log) // MOST_ROWS))
    errors, groupings = critics.errors[rows], list(_groupings(log, rows))
    surprises = [
        (log.actions == a) - known.behaviour[known.rows, a] for a in commonest(log.actions)
    ]
    for name, groups in groupings:
        outcomes = dependence(errors, groups)
        if outcomes.chance * len(groupings) >= CHANCE:
            continue
        for actions in (dependence(each[rows], groups) for each in surprises):
            bias = errors.std() * (outcomes.share * actions.share) ** 0.5
            if actions.chance * len(surprises) < CHANCE and bias > BIAS * (value.high - value.low):
                yield (
                    f"The models of the outcome and of the logged action both miss a pattern in "
                    f"{name}, so an action may get the credit for it. Try another --learner, add "
                    "that pattern as a feature, or name the logged probabilities with --propensity."
                )
                return


def _groupings(log: Log, rows: slice) -> Iterator[tuple[str, np.ndarray]]:
    """Bands of each number, and of each two columns together."""
    coarse = []
    for column in feature_columns(log.schema, log.states)[:MOST_FEATURES]:
        values = np.nan_to_num(column.values[rows])
        coarse.append((column.name, bands(values, 3)))
        yield f"'{column.name}'", bands(values, 8)
    for (first, ours), (second, theirs) in itertools.combinations(coarse[:MOST_CROSSED], 2):
        yield f"'{first}' and '{second}' together", crossed(ours, theirs)
