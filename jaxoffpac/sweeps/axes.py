"""The axes that split a sweep into cells: its algorithms, its problems and its grid's choices.

Within a cell, runs differ only in numbers and seeds, and so step together in one program.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.errors import InputError
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.experience import Experience
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.problems.transitions import Transitions
from jaxoffpac.sweeps import trials
from jaxoffpac.sweeps.case import Case, is_real
from jaxoffpac.sweeps.descriptions import has_own_prepare
from jaxoffpac.sweeps.labels import TRIAL, Label, is_label, named, naming, native

MAX_CELLS = 10_000

Algorithms = Algorithm | Mapping[str, Algorithm]
Evaluate = FiniteMDP | Environment | bool
Evaluations = Evaluate | Sequence[Evaluate] | Mapping[str, Evaluate]
Grid = Mapping[str, ArrayLike | Iterable[object]] | Iterable[trials.Trial]


class Axes(NamedTuple):
    labels: dict[str, list[Label]]
    """The axes along which the cells lie. A sweep without any has one cell. Along `trial`, a cell
    may take up several places."""
    order: list[str]
    """These and the axes within a cell, as a result has them."""
    cases: list[Case]
    """One for each cell, with the last axis varying fastest."""

    @classmethod
    def of(cls, algorithm: Algorithms, problem: object, evaluate: Evaluations, grid: Any) -> Self:
        algorithms = _algorithms(algorithm)
        problems = _problems(problem, list(algorithms.values()))
        evaluations = _evaluations(evaluate, problems)
        options = {"algorithm": algorithms} if isinstance(algorithm, Mapping) else {}
        options |= {"problem": problems} if problems else {}

        def case(labels: dict[str, Label]) -> Case:
            at = labels.get("problem")
            own = problems.get(at, problem), evaluations.get(at, evaluate)
            return Case(labels, algorithms[labels.get("algorithm")], *own, {})

        labels = {name: list(each) for name, each in options.items()}
        axes = cls(labels, list(labels), list(map(case, _places(labels))))
        return axes._by_settings(dict(grid)) if hasattr(grid, "keys") else axes._by_trials(grid)

    def _by_settings(self, grid: dict[str, Any]) -> Self:
        """With an axis for each setting."""
        if taken := sorted(self.labels.keys() & grid.keys()):
            raise InputError(f"grid: '{taken[0]}' already names an axis. Rename the setting.")
        for case, name in itertools.product(self.cases, grid):
            with naming(case.labels):
                case.value_of(str(name))
        options = {name: _choices(name, x) for name, x in grid.items() if self._is_choice(name, x)}
        labels = self.labels | {name: list(each) for name, each in options.items()}
        numbers = {name: values for name, values in grid.items() if name not in options}

        def cell(case: Case, place: dict[str, Label]) -> Case:
            with naming(case.labels | place):
                case = case.with_choices({name: options[name][place[name]] for name in options})
            return case._replace(labels=case.labels | place, numbers=numbers)

        _check_size(math.prod(map(len, labels.values())))
        cases = list(itertools.starmap(cell, itertools.product(self.cases, _places(options))))
        return self._replace(labels=labels, order=[*self.order, *grid], cases=cases)

    def _by_trials(self, grid: object) -> Self:
        """With one axis for all the trials."""
        listed = trials.listed(grid)
        _check_size(len(cases := trials.divided(listed, self.cases)))
        divides = {TRIAL: list(range(len(listed)))} if len(cases) > len(self.cases) else {}
        return self._replace(labels=self.labels | divides, order=[*self.order, TRIAL], cases=cases)

    def _is_choice(self, name: str, values: Any) -> bool:
        """Whether each of a setting's values needs a cell of its own."""
        if isinstance(values, Mapping) or not checks.is_many(values):
            return True
        if not isinstance(values, Iterator) and not all(map(is_real, values)):
            return True
        numbers = checks.numbers(f"grid['{name}']", values, ("values",))
        return not all(case.is_data(name, numbers) for case in self.cases)


def is_problem(thing: object) -> bool:
    return isinstance(thing, FiniteMDP | Transitions | Experience | Environment)


def _places(axes: Mapping[str, Iterable[Label]]) -> list[dict[str, Label]]:
    """Every combination of labels."""
    labels = list(map(list, axes.values()))
    _check_size(math.prod(map(len, labels)))
    return [dict(zip(axes, at, strict=True)) for at in itertools.product(*labels)]


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(
            f"{cells:,} combinations of algorithms, problems and choices is past the limit of "
            f"{MAX_CELLS:,}."
        )


def _algorithms(given: Algorithms) -> dict[Label, Algorithm]:
    found: dict[Label, Any] = (
        named("algorithm", given) if isinstance(given, Mapping) else {None: given}
    )
    for algorithm in found.values():
        if not isinstance(algorithm, Algorithm):
            raise InputError(
                "Expected an algorithm such as DROffPAC(), or a dict of them by name, not "
                f"{algorithm!r:.60}."
            )
    return found


def _problems(given: object, algorithms: list[Algorithm]) -> dict[Label, object]:
    """The problems by label, or none if `given` is itself one problem."""
    # A user's own `prepare` may take a tuple, or a list or dict of other things, as its problem.
    own = all(map(has_own_prepare, algorithms))
    if isinstance(given, Mapping | list):
        problems = given if isinstance(given, Mapping) else dict(enumerate(given))
        if not own or (problems and all(map(is_problem, problems.values()))):
            return named("problem", problems)
    elif isinstance(given, tuple | Iterator | ValuesView) and not own:
        return named("problem", dict(enumerate(itertools.islice(given, MAX_CELLS + 1))))
    return {}


def _evaluations(given: Evaluations, problems: Mapping[Label, object]) -> dict[Label, object]:
    """Each problem's `evaluate`, or none if `given` is for all."""
    if not problems or not isinstance(given, Mapping | list | tuple):
        return {}
    if isinstance(given, Mapping) and given.keys() == problems.keys():
        return {label: given[label] for label in given}
    if not isinstance(given, Mapping) and len(given) == len(problems):
        return dict(zip(problems, given, strict=True))
    raise InputError("evaluate must have one entry for each problem, by the same names.")


def _choices(name: str, values: object) -> dict[Label, object]:
    """Words, numbers and None label themselves. Other values are numbered, if not named."""
    if isinstance(values, Mapping):
        return named(f"grid['{name}']", values)
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise InputError(f"grid['{name}'] is {values!r:.60}; expected a list of values, or a dict.")
    if not all(map(is_label, values)):
        return named(f"grid['{name}']", dict(enumerate(values)))
    if len(set(values)) < len(values):
        raise InputError(f"grid['{name}'] lists a value twice.")
    return named(f"grid['{name}']", {value: native(value) for value in values})
