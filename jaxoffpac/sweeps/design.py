"""What a sweep was asked for: its runs, and the steps at which they are recorded."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

import jax
import numpy as np

from jaxoffpac import checks
from jaxoffpac.algorithms.base import is_traced
from jaxoffpac.errors import InputError
from jaxoffpac.sweeps.case import ENVIRONMENT, TRACED, Case
from jaxoffpac.sweeps.labels import TRIAL, naming

DEFAULT_RECORDS = 40
MAX_RECORDS = 100_000
MAX_RUNS = 2**24
MAX_STEPS = 2**53

T = TypeVar("T")


@dataclass(frozen=True)
class Design:
    seeds: np.ndarray
    grid: dict[str, np.ndarray]
    """The labels along each axis that comes before the seeds."""
    settings: dict[str, np.ndarray]
    """The numbers that vary, each in a shape that broadcasts to the grid's."""
    schedule: list[int]
    """The recorded steps, in order. The last one ends the sweep."""

    @classmethod
    def build(
        cls,
        case: Case,
        seeds: int | Iterable[int],
        steps: int | None,
        record_every: int | Iterable[int] | None,
    ) -> Self:
        if any(map(is_traced, jax.tree.leaves((case.algorithm, case.problem, seeds, steps)))):
            raise InputError(TRACED)
        settings = {
            name: checks.numbers(f"grid['{name}']", values, ("values",))
            for name, values in case.numbers.items()
        }
        if case.trials:
            grid = {TRIAL: np.array(list(case.trials))}
        else:
            grid = {name: _axis(name, values) for name, values in settings.items()}
            settings = dict(zip(grid, np.ix_(*grid.values()), strict=True))
        steps = case.algorithm.default_steps if steps is None else steps
        design = cls(_seeds(seeds), grid, settings, _schedule(steps, record_every))
        check_runs(design.size)
        design._check_settings(case)
        return design

    @property
    def shape(self) -> tuple[int, ...]:
        return *map(len, self.grid.values()), len(self.seeds)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def algorithm_settings(self) -> dict[str, np.ndarray]:
        """Those `settings` that are fields of the algorithm."""
        others = {name for name in self.settings if name.startswith(ENVIRONMENT)} | {"gamma"}
        return {name: values for name, values in self.settings.items() if name not in others}

    def of_runs(self, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """`values`, which broadcast to the grid, for the runs at these places of the flat sweep."""
        places = np.unravel_index(indices, self.shape)
        return np.broadcast_to(values[..., None], self.shape)[places]

    def seeds_of(self, indices: np.ndarray) -> np.ndarray:
        """Seeds vary fastest."""
        return self.seeds[indices % len(self.seeds)]

    def _check_settings(self, case: Case) -> None:
        for gamma in np.unique(self.settings.get("gamma", [])):
            getattr(case.problem, "check_discount", checks.discount)(gamma)
        settings = self.algorithm_settings
        columns = (column.ravel().tolist() for column in np.broadcast_arrays(*settings.values()))
        for place, values in enumerate(zip(*columns, strict=True) if settings else [()]):
            with naming({TRIAL: int(self.grid[TRIAL][place])} if case.trials else {}):
                case.algorithm.replace(**dict(zip(settings, values, strict=True))).check()


def check_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(f"{count:,} runs is past the limit of {MAX_RUNS:,}.")


def reusable(values: T) -> T | list[int]:
    """`values`, in a form that every cell can read."""
    return list(itertools.islice(values, MAX_RUNS + 1)) if isinstance(values, Iterator) else values


def whole(name: str, value: float, high: int) -> int:
    with suppress(TypeError, ValueError):
        if 1 <= value <= high and value % 1 == 0:
            return int(value)
    raise InputError(f"{name} is {value!r}; expected a whole number from 1 to {high:,}.")


def _seeds(seeds: int | Iterable[int]) -> np.ndarray:
    if not isinstance(seeds, Iterable):
        return np.arange(whole("seeds", seeds, MAX_RUNS), dtype=np.int32)
    listed = checks.indices("seeds", list(itertools.islice(seeds, MAX_RUNS + 1)), "N", None)
    if len(np.unique(listed)) < len(listed):
        raise InputError("seeds lists a seed twice, which would make the intervals too narrow.")
    return listed


def _axis(name: str, values: np.ndarray) -> np.ndarray:
    if len(np.unique(values)) < len(values):
        raise InputError(f"grid['{name}'] lists a value twice.")
    return values


def _schedule(steps: int, record_every: int | Iterable[int] | None) -> list[int]:
    steps = whole("steps", steps, MAX_STEPS)
    if isinstance(record_every, Iterable):
        return sorted({steps, *(whole("a recorded step", step, steps) for step in record_every)})
    if record_every is None:
        record_every = -(-steps // DEFAULT_RECORDS)
    every = whole("record_every", record_every, MAX_STEPS)
    if steps // every > MAX_RECORDS:
        raise InputError(f"record_every={every} is past the limit of {MAX_RECORDS:,} records.")
    return [*range(every, steps, every), steps]
