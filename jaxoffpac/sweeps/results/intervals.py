"""The centre of many runs, with a 95% interval.

The interquartile mean and the stratified bootstrap are those of Agarwal, Schwarzer, Castro,
Courville and Bellemare (2021). A run that is NaN is left out.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy.special import stdtrit

Centre = Literal["mean", "iqm"]
Estimate = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The centre, and the low and the high end of its interval."""

CONFIDENCE = 0.95
TRIMMED = {"mean": 0.0, "iqm": 0.25}
RESAMPLES = 2_000
DRAWS_AT_ONCE = 2**21


def student(runs: np.ndarray) -> Estimate:
    """The mean along the last axis, with Student's interval."""
    count = np.sum(~np.isnan(runs), -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(runs, -1) / count
        error = np.sqrt(np.nansum((runs - mean[..., None]) ** 2, -1) / (count - 1) / count)
        margin = error * stdtrit(count - 1, (1 + CONFIDENCE) / 2)
        return mean, mean - margin, mean + margin


def stratified(runs: np.ndarray, centre: Centre) -> Estimate:
    """The centre of the last two axes, strata by seeds, with a percentile bootstrap's interval.

    A resample draws each stratum's runs from that stratum alone, with replacement.
    """
    tables = runs.reshape(-1, *runs.shape[-2:])
    kept, found = ~np.isnan(tables), np.full((3, len(tables)), np.nan)
    # Tables with as many runs in each stratum share their draws.
    counts = kept.sum(-1)
    for sizes in np.unique(counts[counts.any(1)], axis=0):
        alike = (counts == sizes).all(1)
        pools = tables[alike][kept[alike]].reshape(-1, sizes.sum())
        found[0, alike] = _centre(pools, centre)
        # With one run in each stratum every resample is the same, which would claim certainty.
        if sizes.max() > 1:
            again = [[_centre(pool[drawn], centre) for pool in pools] for drawn in _draws(sizes)]
            tail = (1 - CONFIDENCE) / 2
            found[1:, alike] = np.quantile(np.hstack(again), [tail, 1 - tail], axis=1)
    middle, low, high = found.reshape(3, *runs.shape[:-2])
    return middle, low, high


def _centre(pools: np.ndarray, centre: Centre) -> np.ndarray:
    cut = int(TRIMMED[centre] * pools.shape[-1])
    return (np.sort(pools)[:, cut:-cut] if cut else pools).mean(-1)


def _draws(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Resamples by rows, as places in the strata laid end to end. They are the same every time."""
    random, rows = np.random.default_rng(0), max(DRAWS_AT_ONCE // sizes.sum(), 1)
    firsts, lengths = np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(sizes, sizes)
    for done in range(0, RESAMPLES, rows):
        yield firsts + random.integers(lengths, size=(min(rows, RESAMPLES - done), len(lengths)))
