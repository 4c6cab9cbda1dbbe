"""Observations that are pytrees of arrays, and the one vector that stands for each."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

from jaxoffpac.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The structure and the shapes of an observation."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, observation: ArrayTree) -> Self:
        leaves, structure = jax.tree.flatten(observation)
        return cls(structure, tuple(map(np.shape, leaves)))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def splits(self) -> np.ndarray:
        """Where each array but the first begins in the vector."""
        return np.cumsum([math.prod(shape) for shape in self.shapes], dtype=int)[:-1]

    def unflattened(self, vector: Array) -> ArrayTree:
        parts = jnp.split(vector, self.splits)
        return self.structure.unflatten(map(jnp.reshape, parts, self.shapes))


def flattened(observations: Any, size: int) -> np.ndarray | Array:
    """(N, size), from a pytree of arrays that each have a first axis of N observations."""
    nested = isinstance(observations, list) and np.isscalar(jax.tree.leaves(observations)[0])
    leaves = [np.asarray(observations)] if nested else jax.tree.leaves(observations)
    # Arrays on the host stay there, where a column's large offset costs no precision.
    numpy = jnp if any(isinstance(leaf, Array) for leaf in leaves) else np
    counts = {np.shape(leaf)[:1] for leaf in leaves}
    count = len(leaves[0]) if len(counts) == 1 and () not in counts else None
    if count is None or sum(map(np.size, leaves)) != count * size:
        raise InputError(
            f"Expected a batch of observations with {size} numbers each, along a first axis, and "
            f"not arrays of the shapes {[np.shape(leaf) for leaf in leaves]}."
        )
    return numpy.concatenate([leaf.reshape(count, math.prod(leaf.shape[1:])) for leaf in leaves], 1)
