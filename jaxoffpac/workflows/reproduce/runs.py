"""The sweeps that several figures share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.parts.mdp import FiniteMDP
from jaxoffpac.results.sweep_result import SweepResult
from jaxoffpac.workflows.sweep import sweep

GAP = "share of the initial optimality gap left"
FIRST_RECORD = 50
RECORDS_PER_DECADE = 8


class Size(NamedTuple):
    seeds: int
    steps: int
    problems: int = 1
    """How many random problems, or random sets of features, to average over."""


def log_steps(steps: int) -> np.ndarray:
    """Records that are evenly spaced in the logarithm, and whole blocks of the loop apart."""
    records = round(RECORDS_PER_DECADE * math.log10(steps / FIRST_RECORD)) + 1
    return FIRST_RECORD * np.unique(np.geomspace(1, steps // FIRST_RECORD, records).round()).astype(
        int
    )


def curve(result: SweepResult, name: str) -> np.ndarray:
    """A curve with seeds as its first axis. Runs that diverged are NaN, so that none is hidden."""
    return result.curves[name].where(~result.diverged).transpose("seed", ...).to_numpy()


def tuned(
    algorithm: Algorithm,
    problems: Sequence[FiniteMDP],
    grid: dict[str, list[float]],
    seeds: int,
    loss: str = "gap",
    measure: Callable[[FiniteMDP], Any] = lambda _: None,
    **options: Any,
) -> tuple[dict[str, float], list[SweepResult]]:
    """The settings with the least mean `loss` over all records, and their results on new seeds.

    Tuning and testing have `seeds` runs each, which lets them share one compiled program.
    """

    def run(grid: dict[str, list[float]], seeds: range) -> list[SweepResult]:
        common = {"grid": grid, "seeds": seeds, "progress": len(problems) == 1, **options}
        return [sweep(algorithm, each, measure=measure(each), **common) for each in problems]

    trials = run(grid, range(seeds, seeds + math.ceil(seeds / math.prod(map(len, grid.values())))))
    losses = np.mean([curve(trial, loss) for trial in trials], (0, 1, -1))
    place = np.unravel_index(np.argmin(np.nan_to_num(losses, nan=np.inf)), losses.shape)
    best = {name: grid[name][index] for name, index in zip(grid, place, strict=True)}
    return best, run({name: [value] for name, value in best.items()}, range(seeds))


def labelled(name: str, settings: dict[str, float]) -> str:
    return f"{name} ({', '.join(f'{value:g}' for value in settings.values())})"
