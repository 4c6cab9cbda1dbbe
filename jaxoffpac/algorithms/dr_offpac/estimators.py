"""The doubly robust value and gradient. Equation numbers are those of Xu et al.'s supplement.

Each gradient is written as a surrogate: a number whose derivative through `batch.probs`, with
every critic held fixed, is the estimate. A critic that is `None` is zero and costs nothing.
"""

import chex
import jax.numpy as jnp
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.equations import flow_equation, td_errors

Values = Array | None


def inflow(batch: Batch, ratio: Values) -> Array:
    """The table whose inner product with any f is In(f; rho)."""
    return batch.births() if ratio is None else batch.births() + batch.arrivals(ratio)


def residuals(batch: Batch, q: Values) -> Array:
    """(N,): the Bellman residuals delta, whose mean at each pair is 0 for the true Q."""
    return batch.centred(batch.rewards) if q is None else td_errors(batch, batch.rewards, q)


def imbalance(batch: Batch, ratio: Values) -> Array:
    """The table of the flow residual In(f; rho) - E[rho f], which is 0 for the true ratio."""
    births = batch.births()
    return births if ratio is None else flow_equation(batch, births).residual(ratio)


def value(batch: Batch, q: Values, ratio: Values) -> Array:
    """J_DR = c E[Qbar(s0)] + E[rho delta] (eq. 17)."""
    direct = jnp.zeros(()) if q is None else batch.at_starts(q)
    if ratio is None:
        return direct
    return direct + jnp.sum(batch.weighted(ratio).weights * residuals(batch, q))


def adjoint_surrogate(
    batch: Batch, q: Values, ratio: Values, q_fix: Values, ratio_fix: Values
) -> Array:
    """In(Q + Q_fix; rho) + E[rho_fix g Qbar(s')]; without the fixes, that of G_I (eq. 20)."""
    repaired = q if q_fix is None else q_fix if q is None else q + q_fix
    surrogate = _inner(inflow(batch, ratio), repaired)
    return surrogate if ratio_fix is None else surrogate + _inner(batch.arrivals(ratio_fix), q)


def forward_correction(
    batch: Batch, q: Values, ratio: Values, grad_q: Values, grad_ratio: Values
) -> Array:
    """What G_DR (eq. 19) adds to G_I, in one direction of w: In(dQ) - E[rho dQ] + E[dRho delta]."""
    errors = batch.spread(residuals(batch, q))
    return _inner(imbalance(batch, ratio), grad_q) + _inner(errors, grad_ratio)


def _inner(table: Array, critic: Values) -> Array:
    if critic is None:
        return jnp.zeros(())
    chex.assert_equal_shape([table, critic])
    return jnp.sum(table * critic)
