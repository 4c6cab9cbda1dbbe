"""Models of the propensities: the behaviour policy's probability mu(a | s) of each action."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxoffpac.logs.data.thresholds import FEW_ACTIONS
from jaxoffpac.logs.nuisance.cross_fitting import (
    Candidate,
    Predictor,
    Sample,
    blaming,
    chunks,
    cross_fit,
)
from jaxoffpac.logs.nuisance.outcomes import BOOSTING, FEWEST_BOOSTED_ROWS, MOST_ROUNDS, splittable

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# The level of the F-test by which an input enters the logistic model.
SCREENING_LEVEL = 0.02
MOST_LOGISTIC_CELLS = 500_000
# No propensity is taken to be less than this share of its action's overall frequency.
FLOOR = 0.005
MIXINGS = 0, 0.02, 0.05, 0.1, 0.2


def probabilities(candidates: Sequence[Candidate], sample: Sample, folds: np.ndarray) -> np.ndarray:
    """(P, A): cross-fitted propensities, shrunk towards the overall frequencies by log loss.

    Most behaviour policies explore a little everywhere, while a logistic model's tails go to 0.
    """
    propensities = cross_fit(candidates, sample, folds, lambda own, _: -np.log(own)).predictions
    actions, masses = sample.actions, sample.masses
    shares = np.bincount(actions, masses, sample.num_actions) / masses.sum()
    own, overall = propensities[np.arange(len(actions)), actions], shares[actions]
    mixing = min(MIXINGS, key=lambda each: -masses @ np.log(own + each * (overall - own)))
    for places in chunks(np.arange(len(propensities))):
        propensities[places] += mixing * (shares - propensities[places])
    return propensities


class Frequencies:
    """A randomised trial: the same propensities everywhere."""

    name = "constant"

    def fit(self, sample: Sample) -> Predictor:
        return lambda inputs: np.tile(_shares(sample), (len(inputs), 1))


class Logistic:
    """On the inputs that differ between actions. The others would only add noise to the weights."""

    name = "linear"

    def fit(self, sample: Sample) -> Predictor:
        from sklearn.feature_selection import f_classif
        from sklearn.linear_model import LogisticRegression

        # A constant input gives NaN, and is left out.
        with warnings.catch_warnings(action="ignore"):
            kept = f_classif(sample.inputs, sample.actions)[1] < SCREENING_LEVEL
            if not kept.any():
                return Frequencies().fit(sample)
            model = Classifier(self.name, LogisticRegression(C=3.0, tol=5e-4))
            rows = np.random.default_rng(0).permutation(len(sample.actions))
            rows = rows[: MOST_LOGISTIC_CELLS // sample.num_actions]
            part = sample.select(rows)
            predict = model.fit(part._replace(inputs=part.inputs[:, kept]))
        return lambda inputs: predict(inputs[:, kept])


@dataclasses.dataclass(frozen=True)
class BoostedClassifier:
    """Boosted trees, which also see what the logistic model says."""

    name = "trees"
    rounds: int

    def fit(self, sample: Sample) -> Predictor:
        from sklearn.ensemble import HistGradientBoostingClassifier

        linear = Logistic().fit(sample)
        counts = np.bincount(sample.actions)
        # Early stopping needs each action on both sides of its own split.
        usable = counts[sample.actions] > 1
        if usable.sum() < FEWEST_BOOSTED_ROWS or np.count_nonzero(counts) > FEW_ACTIONS:
            return linear

        used = splittable(sample.inputs)

        def design(inputs: np.ndarray) -> np.ndarray:
            return np.hstack([inputs[:, used], linear(inputs)])

        trees = HistGradientBoostingClassifier(max_iter=min(self.rounds, MOST_ROUNDS), **BOOSTING)
        part = sample.select(usable)._replace(inputs=design(sample.inputs[usable]))
        predict = Classifier(self.name, trees).fit(part)
        return lambda inputs: predict(design(inputs))


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A scikit-learn classifier."""

    name: str
    estimator: "BaseEstimator"

    def fit(self, sample: Sample) -> Predictor:
        from sklearn.base import clone

        if len(seen := np.unique(sample.actions)) == 1:
            return Frequencies().fit(sample)
        model: Any = clone(self.estimator, safe=False)
        with blaming(self.name):
            model.fit(sample.inputs, sample.actions, **sample.weighting(model))

        @blaming(self.name)
        def predict(inputs: np.ndarray) -> np.ndarray:
            propensities = np.zeros((len(inputs), sample.num_actions))
            propensities[:, seen] = model.predict_proba(inputs)
            return (1 - FLOOR) * propensities + FLOOR * _shares(sample)

        return predict


def _shares(sample: Sample) -> np.ndarray:
    counts = np.bincount(sample.actions, sample.masses, sample.num_actions) + 0.5
    return counts / counts.sum()
