"""What a sweep was asked for: its runs, and the steps at which they are recorded."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

import jax
import numpy as np

from jaxoffpac import checks
from jaxoffpac.algorithms.base import Algorithm, is_traced
from jaxoffpac.errors import InputError
from jaxoffpac.sweeps.loop import Run

DEFAULT_RECORDS = 40
MAX_RECORDS = 100_000
MAX_RUNS = 2**24
MAX_STEPS = 2**53
TRACED = "A sweep cannot run under jax.grad, jit or vmap. Use jo.train, which is pure."

T = TypeVar("T")


@dataclass(frozen=True)
class Design:
    seeds: np.ndarray
    grid: dict[str, np.ndarray]
    schedule: list[int]
    """The recorded steps, in order. The last one ends the sweep."""

    @classmethod
    def build(
        cls,
        algorithm: Algorithm,
        problem: object,
        seeds: int | Iterable[int],
        grid: Mapping[str, object],
        steps: int | None,
        record_every: int | Iterable[int] | None,
        cells: int,
    ) -> Self:
        """The design of one of a sweep's `cells`, whose `grid` holds only numbers."""
        if any(map(is_traced, jax.tree.leaves((algorithm, problem, seeds, dict(grid), steps)))):
            raise InputError(TRACED)
        axes = {name: _axis(algorithm, problem, name, values) for name, values in grid.items()}
        steps = algorithm.default_steps if steps is None else steps
        design = cls(_seeds(seeds), axes, _schedule(steps, record_every))
        if (size := cells * design.size) > MAX_RUNS:
            raise InputError(f"{size:,} runs is past the limit of {MAX_RUNS:,}.")
        names = [name for name in axes if name != "gamma"]
        for values in itertools.product(*(axes[name].tolist() for name in names)):
            algorithm.replace(**dict(zip(names, values, strict=True))).check()
        return design

    @property
    def shape(self) -> tuple[int, ...]:
        return *map(len, self.grid.values()), len(self.seeds)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def runs(self, indices: np.ndarray) -> Run:
        """The runs at the given places of the flattened grid, in which seeds vary fastest."""
        *places, seed_places = np.unravel_index(indices, self.shape)
        settings = {name: self.grid[name][at] for name, at in zip(self.grid, places, strict=True)}
        return Run(self.seeds[seed_places], settings)


def reusable(values: T) -> T | list[int]:
    """`values`, in a form that every cell can read."""
    match values:
        case Iterator():
            return list(itertools.islice(values, MAX_RUNS + 1))
    return values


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


def _axis(algorithm: Algorithm, problem: object, name: str, values: object) -> np.ndarray:
    known = [field.name for field in dataclasses.fields(algorithm)]
    known += [] if algorithm.average_reward else ["gamma"]
    if name not in known:
        raise InputError(
            f"grid: '{name}' is not a setting here. A grid can vary {', '.join(known)}."
        )
    axis = checks.numbers(f"grid['{name}']", values, ("values",))
    if len(np.unique(axis)) < len(axis):
        raise InputError(f"grid['{name}'] lists a value twice.")
    if name == "gamma":
        for gamma in axis:
            getattr(problem, "check_discount", checks.discount)(gamma)
    return axis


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
