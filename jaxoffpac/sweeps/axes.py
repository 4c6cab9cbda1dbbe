"""The axes that split a sweep into cells: its algorithms, its problems and its grid's choices.

Within a cell, runs differ only in numbers and seeds, and so step together in one program.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.errors import InputError
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.experience import Experience
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.problems.transitions import Transitions
from jaxoffpac.sweeps.descriptions import has_own_prepare
from jaxoffpac.sweeps.loop import is_numeric

MAX_CELLS = 10_000

T = TypeVar("T")
Label = str | float | None
Algorithms = Algorithm | Mapping[str, Algorithm]
Evaluate = FiniteMDP | Environment | bool
Evaluations = Evaluate | Sequence[Evaluate] | Mapping[str, Evaluate]
Grid = Mapping[str, ArrayLike | Iterable[object]]


class Case(NamedTuple):
    """What one cell is asked to run."""

    labels: dict[str, Label]
    algorithm: Algorithm
    problem: object
    evaluate: object


class Axes(NamedTuple):
    labels: dict[str, list[Label]]
    """The axes along which the cells lie. A sweep without any has one cell."""
    numbers: Grid
    """The rest of the grid, which every cell runs."""
    order: list[str]
    """Both kinds, as a result has them."""
    cases: list[Case]
    """One for each cell, with the last axis varying fastest."""

    @classmethod
    def of(cls, algorithm: Algorithms, problem: object, evaluate: Evaluations, grid: Grid) -> Self:
        if not hasattr(grid, "keys"):
            raise InputError(f"grid is {grid!r:.60}; expected a dict from settings to values.")
        named = _algorithms(algorithm)
        algorithms = list(named.values())
        options: dict[str, dict] = {} if algorithms[0] is algorithm else {"algorithm": named}
        if problems := _problems(problem, algorithms):
            options["problem"] = problems
        if taken := sorted(options.keys() & grid.keys()):
            raise InputError(f"grid: '{taken[0]}' already names an axis. Rename the setting.")
        order = [*options, *grid]
        choices = [name for name in grid if _is_choice(name, grid[name], algorithms)]
        options |= {name: _choices(name, grid[name]) for name in choices}
        if (size := math.prod(map(len, options.values()))) > MAX_CELLS:
            raise InputError(
                f"{size:,} combinations of algorithms, problems and choices is past the limit of "
                f"{MAX_CELLS:,}."
            )
        evaluations = _evaluations(evaluate, problems)

        def case(labels: dict[str, Label]) -> Case:
            chosen = {name: options[name][label] for name, label in labels.items()}
            settings = {name: chosen.pop(name) for name in choices}
            base = chosen.get("algorithm", algorithm)
            with naming(labels):
                if lacking := [name for name in settings if name not in _fields(base)]:
                    raise InputError(f"grid: '{lacking[0]}' is not a setting of this algorithm.")
            varied = base.replace(**settings) if settings else base
            exact = evaluations.get(labels.get("problem"), evaluate)
            return Case(labels, varied, chosen.get("problem", problem), exact)

        places = (
            dict(zip(options, at, strict=True)) for at in itertools.product(*options.values())
        )
        numbers = {name: values for name, values in grid.items() if name not in choices}
        labels = {name: list(each) for name, each in options.items()}
        return cls(labels, numbers, order, list(map(case, places)))


@contextmanager
def naming(labels: Mapping[str, Label]) -> Iterator[None]:
    """Say in a refusal which cell it is about."""
    try:
        yield
    except InputError as error:
        if not labels:
            raise
        raise InputError(f"{located(labels)}{error}") from error


def located(labels: Mapping[str, Label]) -> str:
    """The start of a message about one cell."""
    place = ", ".join(f"{name}={label!r}" for name, label in labels.items())
    return f"At {place}: " if labels else ""


def _algorithms(given: Algorithms) -> dict[Label, Algorithm]:
    match given:
        case Mapping():
            named = _named("algorithm", given)
        case _:
            named: dict[Label, Algorithm] = {None: given}
    for algorithm in named.values():
        if not isinstance(algorithm, Algorithm):
            raise InputError(
                "Expected an algorithm such as DROffPAC(), or a dict of them by name, not "
                f"{algorithm!r:.60}."
            )
    return named


def _problems(given: object, algorithms: list[Algorithm]) -> dict[Label, object]:
    """The problems by label, or none if `given` is itself one problem."""
    # A user's own `prepare` may take a tuple, or a list or dict of other things, as its problem.
    own = all(map(has_own_prepare, algorithms))
    match given:
        case Mapping() if not own or (given and all(map(is_problem, given.values()))):
            return _named("problem", given)
        case list() if not own or (given and all(map(is_problem, given))):
            return _named("problem", dict(enumerate(given)))
        case tuple() | Iterator() | ValuesView() if not own:
            return _named("problem", dict(enumerate(itertools.islice(given, MAX_CELLS + 1))))
    return {}


def is_problem(thing: object) -> bool:
    match thing:
        case FiniteMDP() | Transitions() | Experience() | Environment():
            return True
    return False


def _evaluations(given: Evaluations, problems: Mapping[Label, object]) -> dict[Label, object]:
    """Each problem's `evaluate`, or none if `given` is for all."""
    match given:
        case Mapping() if problems and given.keys() == problems.keys():
            return {label: given[label] for label in given}
        case [*each] if len(each) == len(problems):
            return dict(zip(problems, each, strict=True))
        case Mapping() | [*_] if problems:
            raise InputError("evaluate must have one entry for each problem, by the same names.")
    return {}


def _fields(algorithm: Algorithm) -> dict[str, bool]:
    """Whether each setting is data to the compiled program."""
    fields = dataclasses.fields(algorithm)
    return {field.name: field.metadata.get("pytree_node", True) for field in fields}


def _is_choice(name: str, values: object, algorithms: list[Algorithm]) -> bool:
    traced = [fields[name] for fields in map(_fields, algorithms) if name in fields]
    match values:
        case Mapping():
            return bool(traced)
        case [*each] if not all(map(is_numeric, each)):
            return bool(traced)
    return not all(traced)


def _choices(name: str, values: object) -> dict[Label, object]:
    """Words, numbers and None label themselves. Other values are numbered, if not named."""
    match values:
        case Mapping():
            return _named(f"grid['{name}']", values)
        case np.ndarray(ndim=1) | jax.Array(ndim=1):
            return _choices(name, values.tolist())
        case [*each] if not all(map(_is_label, each)):
            return _named(f"grid['{name}']", dict(enumerate(each)))
        case [*each]:
            if len(set(each)) < len(each):
                raise InputError(f"grid['{name}'] lists a value twice.")
            return _named(f"grid['{name}']", {value: _native(value) for value in each})
    raise InputError(f"grid['{name}'] is {values!r:.60}; expected a list of values, or a dict.")


def _named(what: str, options: Mapping[Label, T] | Mapping[str, T]) -> dict[Label, T]:
    if not options:
        raise InputError(f"{what} is empty.")
    for label in options:
        if not _is_label(label):
            raise InputError(f"{what} has the name {label!r:.60}; expected a word or a number.")
    return {_native(label): option for label, option in options.items()}


def _is_label(value: object) -> bool:
    match _native(value):
        case None | str() | int():
            return True
        case float() as number:
            return math.isfinite(number)
    return False


def _native(value: T) -> T:
    match value:
        case np.generic():
            return value.item()
    return value
