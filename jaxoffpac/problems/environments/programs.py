"""Functions that are equal when they compute the same.

`jit` compares functions by identity, so it would compile again for each copy of an environment.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Identified:
    """A function that is compared by its `program`."""

    program: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def program_of(function: Callable[..., object], *arguments: object) -> Hashable:
    """A digest of what `function` computes, constants included, and its result's structure."""
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    text = traced.lower().as_text()
    if "callback" in text:  # The text does not show what the host will do.
        return function
    return hashlib.sha256(text.encode()).hexdigest(), jax.tree.structure(traced.out_info)
