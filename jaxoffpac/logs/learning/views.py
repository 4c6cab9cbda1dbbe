"""What a network policy sees of a log's states."""

import dataclasses
import itertools
import math
from typing import Self

import numpy as np

from jaxoffpac.logs.data.columns import feature_columns, schema_of, state_columns
from jaxoffpac.logs.data.encoder import Coding, Column, encoded
from jaxoffpac.logs.data.labels import Labels
from jaxoffpac.logs.data.log import Log, Schema, States
from jaxoffpac.logs.nuisance.empirical_mdp import normalised
from jaxoffpac.logs.policies.network_policy import NetworkPolicy
from jaxoffpac.logs.policies.policy import Policy, TablePolicy
from jaxoffpac.models.networks import Scaling
from jaxoffpac.models.observed_policy import ObservedPolicy

MOST_CATEGORIES = 50
MOST_TABULATED_PAIRS = 300_000


@dataclasses.dataclass(frozen=True)
class View:
    """The features, then the state's columns, encoded as the training rows suggest."""

    schema: Schema
    codings: tuple[Coding, ...]

    @classmethod
    def of(cls, log: Log) -> Self:
        columns = _columns(log.schema, log.states)
        return cls(log.schema, tuple(Coding.of(column, MOST_CATEGORIES) for column in columns))

    def inputs(self, states: States) -> np.ndarray:
        """(N, k)."""
        return encoded(self.codings, _stacked(_columns(self.schema, states)))

    def scaling(self, inputs: np.ndarray) -> Scaling:
        """Standardising, but for indicators, of which a rare one would become huge."""
        scaling, binary = Scaling.of(inputs), ((inputs == 0) | (inputs == 1)).all(0)
        return scaling.replace(spread=np.where(binary, 0.5, scaling.spread))

    def policy(self, network: ObservedPolicy, log: Log) -> Policy:
        """The network on the log's own columns, or as a table if they are all discrete."""
        schema = self.schema
        columns = _columns(schema, log.states[np.arange(1)])
        own, restriction = schema_of(columns, schema.actions), next(iter(log.restrictions), None)
        optional = len(columns) - len(schema.features)
        policy = NetworkPolicy(own, network, self.codings, optional, restriction=restriction)
        if schema.features:
            return policy
        # Combinations of labels that the log lacks get a rule too.
        levels = [each.labels.texts for each in state_columns(schema, log.states) if each.labels]
        states = schema.states
        if math.prod(map(len, levels)) * len(schema.actions) <= MOST_TABULATED_PAIRS:
            combinations = (sum(each, ()) for each in itertools.product(*levels))
            states = Labels.of(states.columns, itertools.chain(states.texts, combinations))
        schema = Schema(states, schema.actions)
        table = policy.probs(
            States(None, _stacked(_columns(schema, States(np.arange(len(states))))))
        )
        return TablePolicy(schema, table, normalised(table.sum(0)))


def _columns(schema: Schema, states: States) -> list[Column]:
    labelled = state_columns(schema, states)
    if schema.features:
        useful = [each for each in labelled if 1 < len(each.labels or ()) <= MOST_CATEGORIES]
        return feature_columns(schema, states) + useful
    # Labels that are numbers may well be in order.
    return labelled + [Column(each.name, each.numbers()) for each in labelled]


def _stacked(columns: list[Column]) -> np.ndarray:
    return np.column_stack([column.values for column in columns]).astype(float)
