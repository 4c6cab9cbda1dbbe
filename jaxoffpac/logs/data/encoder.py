"""The encoder: a log's named columns, with their text and gaps, as the inputs of a model.

A policy's network takes these inputs, and saves the codings. `design` adds what only critics see.
"""

import dataclasses
from typing import Self

import numpy as np

from jaxoffpac.logs.data.columns import Column, feature_columns, stacked, state_columns
from jaxoffpac.logs.data.log import Log, States
from jaxoffpac.logs.predict import Coding, Schema, encoded

MOST_POLICY_CATEGORIES = 50


def fit_coding(column: Column, most_categories: int) -> Coding:
    """Median imputation with an indicator for numbers, and one-hot for the commonest labels."""
    if column.labels is None:
        gaps = np.isnan(column.values)
        fill = 0.0 if gaps.all() else float(np.median(column.values[~gaps]))
        return Coding(fill, bool(gaps.any()))
    counts = np.bincount(column.values[column.values >= 0].astype(int))
    common = np.sort(np.argsort(-counts, kind="stable")[:most_categories])
    common = common[counts[common] > 0]
    return Coding(categories=common.tolist(), shares=(counts[common] / len(column.values)).tolist())


def policy_columns(schema: Schema, states: States) -> list[Column]:
    """What a network policy sees: the features, and then the state's columns."""
    labelled = state_columns(schema, states)
    if schema.features:
        useful = [each for each in labelled if 1 < len(each.labels or ()) <= MOST_POLICY_CATEGORIES]
        return feature_columns(schema, states) + useful
    # Labels that are numbers may well be in order.
    return labelled + [Column(each.name, each.numbers()) for each in labelled]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The codings of `policy_columns`, fitted to the training rows."""

    schema: Schema
    codings: tuple[Coding, ...]

    @classmethod
    def of(cls, log: Log) -> Self:
        columns = policy_columns(log.schema, log.states)
        return cls(log.schema, tuple(fit_coding(each, MOST_POLICY_CATEGORIES) for each in columns))

    def __call__(self, states: States) -> np.ndarray:
        """(N, k)."""
        return encoded(self.codings, stacked(policy_columns(self.schema, states), len(states)))
