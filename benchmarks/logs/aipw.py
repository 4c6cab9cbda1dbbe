"""Plain five-fold cross-fitted AIPW, on one step or a few, with a normal interval."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

RIDGE = RidgeCV(alphas=np.logspace(-1, 4, 6))
LOGISTIC = LogisticRegression()
FOLDS = GroupKFold(5, shuffle=True, random_state=0)


def design(columns: pd.DataFrame) -> np.ndarray:
    """Indicators for text and gaps, medians in the gaps, logs of skewed columns, standard units."""
    table = pd.get_dummies(columns).astype(float)
    skewed = table.columns[(table.min() > 0) & (table.skew() > 1)]
    table[skewed] = np.log(table[skewed])
    gaps = table.loc[:, table.isna().any()].isna()
    return StandardScaler().fit_transform(np.hstack([table.fillna(table.median()), gaps]))


def step_scores(
    inputs: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
    probs: np.ndarray,
    units: np.ndarray,
    propensities: np.ndarray | None = None,
    models: tuple[BaseEstimator, BaseEstimator] = (RIDGE, LOGISTIC),
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's Qbar, its Q and its weight."""
    rows, q = np.arange(len(actions)), np.zeros(probs.shape)
    for fitted, held in FOLDS.split(inputs, groups=units):
        for action in range(probs.shape[1]):
            own = fitted[actions[fitted] == action]
            q[held, action] = clone(models[0]).fit(inputs[own], targets[own]).predict(inputs[held])
    if propensities is None:
        options = {"groups": units, "cv": FOLDS, "method": "predict_proba"}
        propensities = cross_val_predict(models[1], inputs, actions, **options)[rows, actions]
    return (probs * q).sum(1), q[rows, actions], probs[rows, actions] / propensities.clip(0.01)


def aipw(
    inputs: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    probs: np.ndarray,
    units: np.ndarray,
    propensities: np.ndarray | None = None,
    horizon: int = 1,
    gamma: float = 1.0,
    models: tuple[BaseEstimator, BaseEstimator] = (RIDGE, LOGISTIC),
) -> dict[str, tuple[float, float, float]]:
    """The value and the gain. The rows are whole episodes of `horizon` steps, in order."""
    score = values = returns = 0.0
    for step in reversed(range(horizon)):
        at = slice(step, None, horizon)
        chances = None if propensities is None else propensities[at]
        targets = rewards[at] + gamma * values
        values, q, weights = step_scores(
            inputs[at], actions[at], targets, probs[at], units[at], chances, models
        )
        score = values + weights * (rewards[at] + gamma * score - q)
        returns = rewards[at] + gamma * returns

    def interval(scores: np.ndarray) -> tuple[float, float, float]:
        error = np.linalg.norm(np.bincount(units[::horizon], scores - scores.mean())) / len(scores)
        return scores.mean(), scores.mean() - 1.96 * error, scores.mean() + 1.96 * error

    return {"value": interval(score), "gain": interval(score - returns)}
