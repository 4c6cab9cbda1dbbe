"""Giving jobs of one outline the same shapes, so that they share a compiled program.

Problems with as many states and actions still list more or fewer outcomes. What is added here is
never drawn and has probability 0, so that a run is the same with it and without.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxoffpac.algorithms.dr_offpac.audit import Audit
from jaxoffpac.algorithms.dr_offpac.streams import Sampler
from jaxoffpac.backend.sampling import AliasTable
from jaxoffpac.problems.simulator import Simulator
from jaxoffpac.sweeps.exact import Exact
from jaxoffpac.sweeps.loop import Job


def outline(job: Job, problem: object) -> Hashable:
    """What a job's program depends on, apart from the number of its problem's outcomes."""
    job = job.traceable()
    shapes = tuple(map(_shape, jax.tree.leaves(job, _lists_outcomes)))
    return jax.tree.structure(job), shapes, _shape(problem)


def largest(jobs: Sequence[Job]) -> Job:
    """Of jobs with one outline, the largest of each array."""
    return jax.tree.map(lambda *leaves: max(leaves, key=_shape), *jobs)


def padded(job: Job, like: Job) -> Job:
    """`job` with the shapes of `like`, which is the `largest` of its outline."""

    def enlarged(part: object, like: Any) -> object:
        if isinstance(part, AliasTable):
            return part.refined(like.thresholds.shape[1])
        if isinstance(part, np.ndarray) and part.shape != like.shape:
            return np.pad(part, [(0, more) for more in np.subtract(like.shape, part.shape)])
        return part

    return jax.tree.map(enlarged, job, like, is_leaf=lambda part: isinstance(part, AliasTable))


def _lists_outcomes(part: object) -> bool:
    return isinstance(part, Sampler | Audit | Simulator | Exact)


def _shape(part: object) -> tuple[int, ...]:
    return getattr(part, "shape", ())
