"""A grid that is a list of trials, each with settings of its own."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.sweeps.case import Case, is_real
from jaxoffpac.sweeps.labels import TRIAL, naming, native

MAX_TRIALS = 100_000

Trial = Mapping[str, Any]


def listed(grid: Any) -> list[Trial]:
    """The trials, each with Python's own scalars."""
    many = isinstance(grid, Iterable) and not isinstance(grid, str)
    trials: list[Any] = list(itertools.islice(grid, MAX_TRIALS + 1)) if many else [grid]
    for trial in trials:
        if not isinstance(trial, Mapping) or not all(isinstance(name, str) for name in trial):
            raise InputError(
                f"grid has {trial!r:.60}; expected a dict from settings to lists of values, or a "
                "list of trials that each are a dict from settings to values."
            )
    if not 0 < len(trials) <= MAX_TRIALS:
        raise InputError(f"grid must list from 1 to {MAX_TRIALS:,} trials.")
    return [{name: _scalar(value) for name, value in trial.items()} for trial in trials]


def divided(trials: Sequence[Trial], cases: Sequence[Case]) -> list[Case]:
    """Each case, once for each group of trials that differ only in numbers."""
    names = list(dict.fromkeys(name for trial in trials for name in trial))
    defaults = []
    for case in cases:
        with naming(case.labels):
            defaults.append({name: case.value_of(name) for name in names})

    def is_data(name: str) -> bool:
        values = [trial[name] for trial in trials if is_real(trial.get(name))]
        return bool(values) and all(case.is_data(name, values) for case in cases)

    data = set(filter(is_data, names))
    numeric_defaults = {name for name in data if all(is_real(each[name]) for each in defaults)}

    def varying(trial: Trial) -> tuple[str, ...]:
        """A trial that leaves a number out still shares a program if the default is a number."""
        given = {name for name in data & trial.keys() if is_real(trial[name])}
        return tuple(name for name in names if name in given | (numeric_defaults - trial.keys()))

    groups: dict[Hashable, dict[int, Trial]] = {}
    for place, trial in enumerate(trials):
        numbers = varying(trial)
        choices = frozenset((name, _key(trial[name])) for name in trial.keys() - numbers)
        groups.setdefault((numbers, choices), {})[place] = trial

    def cell(case: Case, default: Trial, group: dict[int, Trial]) -> Case:
        place, first = next(iter(group.items()))
        numbers = {x: [each.get(x, default[x]) for each in group.values()] for x in varying(first)}
        labels = case.labels | ({TRIAL: place} if len(groups) > 1 else {})
        with naming(labels):
            case = case.with_choices({name: first[name] for name in first if name not in numbers})
        return case._replace(labels=labels, numbers=numbers, trials=group)

    pairs = zip(cases, defaults, strict=True)
    return [cell(*pair, group) for pair in pairs for group in groups.values()]


def _scalar(value: object) -> object:
    return np.asarray(value).item() if is_real(value) else native(value)


def _key(value: object) -> Hashable:
    """Choices are the same if they are equal. Arrays and lists must be the same object."""
    try:
        hash(value)
    except TypeError:
        return None, id(value)
    return type(value), value
