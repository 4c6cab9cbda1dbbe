"""Cross-fitting: each place gets its prediction from a model that did not see its unit."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from jaxoffpac.errors import InputError

# More rows add little to a model that the scores correct anyway.
MOST_FITTED_ROWS = 100_000
# A richer model that is not ahead after so many folds is given up.
TRIAL_FOLDS = 2
# On fewer rows, threads mostly wait for each other: ten times as long, if a core is busy.
FEWEST_THREADED_ROWS = 50_000

Predictor = Callable[[np.ndarray], np.ndarray]
"""From (n, k) inputs to one number for each action, (n, A)."""


class Sample(NamedTuple):
    inputs: np.ndarray
    actions: np.ndarray
    targets: np.ndarray
    num_actions: int


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    def fit(self, sample: Sample) -> Predictor: ...


class Winner(NamedTuple):
    name: str
    predictions: np.ndarray
    """(P, A)."""
    loss: float


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """An estimator's complaint about its data, as an `InputError`."""
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"The learner {name} failed on this log: {str(error).rstrip('.'):.300}. It is given an "
            "array of standardised numbers and indicators, without names. Choose another learner."
        ) from error


def squared_error(predicted: np.ndarray, targets: np.ndarray) -> float:
    return float(np.sum((predicted - targets) ** 2))


def cross_fit(
    candidates: Sequence[Candidate],
    sample: Sample,
    folds: np.ndarray,
    loss: Callable[[np.ndarray, np.ndarray], float] = squared_error,
) -> Winner:
    """The predictions of the candidate with the least held-out loss; the earlier one wins a tie.

    `sample.inputs` and `folds` may go on past the rows, to further places that need predictions.
    """
    size, best, best_losses = len(sample.actions), None, np.empty(0)
    for candidate in candidates:
        predictions, losses = np.empty((len(folds), sample.num_actions)), []
        for fold in np.unique(folds):
            fitted, held = training_rows(folds[:size], fold), np.flatnonzero(folds == fold)
            part = sample.inputs[fitted], sample.actions[fitted], sample.targets[fitted]
            with _thread_pools().limit(limits=1 if size < FEWEST_THREADED_ROWS else None):
                predict = candidate.fit(Sample(*part, sample.num_actions))
                predictions[held] = predict(sample.inputs[held])
            rows = held[held < size]
            losses.append(loss(predictions[rows, sample.actions[rows]], sample.targets[rows]))
            tried = len(losses) >= min(TRIAL_FOLDS, len(best_losses))
            if best and tried and sum(losses) >= best_losses[: len(losses)].sum():
                break
        else:
            best, best_losses = Winner(candidate.name, predictions, sum(losses)), np.array(losses)
    assert best is not None
    return best


@functools.cache
def _thread_pools() -> ThreadpoolController:
    import sklearn  # noqa: F401 - The controller finds only the libraries that are loaded.

    return ThreadpoolController()


class Memory:
    """`cross_fit`, which is not repeated for the same candidates and data."""

    def __init__(self) -> None:
        self._winners: dict[tuple[int, bytes], Winner] = {}

    def cross_fit(
        self,
        candidates: Sequence[Candidate],
        sample: Sample,
        folds: np.ndarray,
        loss: Callable[[np.ndarray, np.ndarray], float] = squared_error,
    ) -> Winner:
        digest = hashlib.sha256()
        for part in *sample, folds:
            digest.update(np.ascontiguousarray(part).data)
        if (key := (id(candidates), digest.digest())) not in self._winners:
            self._winners[key] = cross_fit(candidates, sample, folds, loss)
        return self._winners[key]


def training_rows(folds: np.ndarray, fold: int) -> np.ndarray:
    """The rows outside a fold; all of them if there is no other."""
    rows = np.flatnonzero((folds != fold) | (folds == fold).all())
    if len(rows) > MOST_FITTED_ROWS:
        return np.random.default_rng(0).choice(rows, MOST_FITTED_ROWS, replace=False)
    return rows
