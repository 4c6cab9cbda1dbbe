"""Telling apart pytrees that differ only in their classes.

JAX 0.10 takes dataclasses with like fields for one structure. Its caches keep them apart by their
hashes alone, and so now and then run one class's program for another.
"""

import dataclasses
from typing import Self

import jax
from flax import struct

from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.sweeps.loop import Job, Measure


class DistinctJob(Job):
    """A job whose structure equals only that of a job with the same classes."""

    classes: tuple[type, ...] = struct.field(pytree_node=False)

    @classmethod
    def build(cls, algorithm: Algorithm, source: object, measures: tuple[Measure, ...]) -> Self:
        return cls(algorithm, source, measures, classes_in((algorithm, source, measures)))


def classes_in(tree: object) -> tuple[type, ...]:
    """Those of its nodes that are dataclasses, in order."""
    found = []
    jax.tree.leaves(tree, is_leaf=lambda node: bool(found.append(type(node))))
    return tuple(filter(dataclasses.is_dataclass, found))
