"""The labels along a sweep's axes, and messages that name a place by them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from jaxoffpac.errors import InputError

T = TypeVar("T")
Label = str | float | None
TRIAL = "trial"


@contextmanager
def naming(labels: Mapping[str, Label]) -> Iterator[None]:
    """Say in a refusal which cell it is about."""
    try:
        yield
    except InputError as error:
        if not labels:
            raise
        raise InputError(f"At {located(labels)}: {error}") from error


def located(labels: Mapping[str, Label]) -> str:
    return ", ".join(f"{name}={label!r}" for name, label in labels.items())


def named(what: str, options: Mapping[Label, T] | Mapping[str, T]) -> dict[Label, T]:
    """`options`, if there are any and each has a name that can label an axis."""
    if not options:
        raise InputError(f"{what} is empty.")
    for label in options:
        if not is_label(label):
            raise InputError(f"{what} has the name {label!r:.60}; expected a word or a number.")
    return {native(label): option for label, option in options.items()}


def is_label(value: object) -> bool:
    value = native(value)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


def native(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    return value.item() if isinstance(value, np.generic) else value
