"""Stochastic solvers of a critic's equation, for any equation and any linear function class.

A solver sees the equation only as `error(theta)`, the mini-batch residual b - A theta. Where it
needs A itself, it differentiates that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxoffpac.backend.linalg import invert_positive

Error = Callable[[Array], Array]

RIDGE = 1e-5


class Iterate(NamedTuple):
    """A critic's parameters and what its solver remembers."""

    params: Array
    trace: Any = None
    """`gtd`: the running mean h of the error. `lstd`: the running mean of b."""
    matrix: Any = None
    """`lstd`: the running mean of A, which all directions of a gradient critic share."""


def start(solver: str, params: Array) -> Iterate:
    trace = None if solver == "td" else jnp.zeros_like(params)
    return Iterate(params, trace, jnp.zeros((params.size,) * 2) if solver == "lstd" else None)


def shift(iterate: Iterate, change: Array) -> Iterate:
    """The iterate of an equation whose solution has moved by `change`."""
    params, trace, matrix = iterate
    if matrix is not None:
        trace += jnp.dot(matrix, change.ravel(), precision="highest").reshape(trace.shape)
    return Iterate(params + change, trace, matrix)


def td(iterate: Iterate, error: Error, step: float) -> Iterate:
    """Preconditioned TD(0) (Sutton, 1988): theta += beta C^-1 e. Whitening has made C = I."""
    return Iterate(iterate.params + step * error(iterate.params))


def gtd(iterate: Iterate, error: Error, step: float) -> Iterate:
    """GTD (Sutton, Szepesvari and Maei, 2008): h += beta (e - h), and theta += beta A^T h."""
    params, trace, _ = iterate
    residual, minus_transpose = jax.vjp(error, params)
    return Iterate(params - step * minus_transpose(trace)[0], trace + step * (residual - trace))


@jax.default_matmul_precision("highest")
def lstd(iterate: Iterate, error: Error, step: float) -> Iterate:
    """LSTD (Bradtke and Barto, 1996): a ridge solve of A theta = b, on their running means.

    The ridge pulls towards the last parameters instead of zero, so it leaves no bias.
    """
    params, target, matrix = iterate
    batch_matrix = -jax.jacfwd(error)(params).reshape(matrix.shape)
    matrix += step * (batch_matrix - matrix)
    target += step * (error(jnp.zeros_like(params)) - target)
    normal = matrix.T @ matrix
    ridge = RIDGE * jnp.max(jnp.diag(normal)) + jnp.finfo(jnp.float32).tiny ** 0.5
    inverse = invert_positive(normal + ridge * jnp.eye(params.size))
    change = inverse @ (matrix.T @ (target.ravel() - matrix @ params.ravel()))
    return Iterate(params + change.reshape(params.shape), target, matrix)


SOLVERS = {"td": td, "gtd": gtd, "lstd": lstd}
