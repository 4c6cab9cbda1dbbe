"""The two equations that all four critics solve.

With A = E[x (x - g xbar(s'))^T], a value equation is A theta = b and a flow equation is
A^T theta = b, for a critic with the features x.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch


class Equation(NamedTuple):
    residual: Callable[[Array], Array]
    """From the critic's table to its table of errors, whose correlation with x is b - A theta."""
    density: Array | None
    """What the transitions' weights were multiplied by, in the log form."""
    flow: bool


def td_errors(batch: Batch, rewards: Array, values: Array) -> Array:
    """(N,): delta = r + g Qbar(s') - Q(s, a), less any average reward."""
    chex.assert_equal_shape([rewards, batch.pairs])
    return batch.centred(rewards + batch.ahead(values) - batch.at_pairs(values))


def value_equation(batch: Batch, rewards: Array, density: Array | None = None) -> Equation:
    """Values are `rewards`, one per transition, plus the values ahead."""
    batch = batch.weighted(density)
    return Equation(lambda q: batch.spread(td_errors(batch, rewards, q)), density, flow=False)


def flow_equation(batch: Batch, supply: Array, density: Array | None = None) -> Equation:
    """The mass that leaves each pair is its `supply` plus the mass that arrives."""
    chex.assert_equal_shape([supply, batch.probs])
    batch = batch.weighted(density)
    return Equation(
        lambda rho: supply + batch.arrivals(rho) - batch.spread(1.0) * rho, density, flow=True
    )
