"""The `Correction`s: what Critics II and III add to AC-DC's gradient, and what they solve."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxoffpac.algorithms.dr_offpac import estimators
from jaxoffpac.algorithms.dr_offpac.critics import complete
from jaxoffpac.algorithms.dr_offpac.equations import flow_equation, value_equation
from jaxoffpac.algorithms.dr_offpac.parts import Critic, Four, Scene
from jaxoffpac.algorithms.dr_offpac.solvers import Iterate


class Adjoint(struct.PyTreeNode):
    """G_DR = grad [In(Q + Q_fix) + E[rho_fix g Qbar(s')]], by the adjoint method.

    One scalar critic, which solves the transposed equation, replaces each gradient critic.
    """

    log_form: bool = struct.field(pytree_node=False)

    def init(self, fits: Four, params: optax.Params) -> Four:
        return fits

    def gradient(
        self, fits: Four, q: Array | None, ratio: Array | None, scene: Scene
    ) -> tuple[optax.Params, Four]:
        batch, critics, scene = scene.batch, scene.source.critics, scene._replace(ratio=ratio)
        ratio_fix = critics.grad_q.read(fits.grad_q, scene)
        q_fix = critics.grad_ratio.read(fits.grad_ratio, scene)
        if ratio is not None and complete(critics.grad_q):
            # The repaired ratio overshoots zero where visits die out, which reverses the gradient.
            ratio_fix = jax.tree.map(lambda fix, rho: jnp.maximum(fix, -rho), ratio_fix, ratio)
        tables = self._terms(Four(q, ratio, ratio_fix, q_fix), critics)
        gradient = jax.grad(self._surrogate)(scene.params, tables, fits, scene)
        flows = flow_equation(batch, estimators.imbalance(batch, ratio))
        values = value_equation(batch, estimators.residuals(batch, q), self._density(ratio))
        return gradient, fits._replace(
            grad_q=critics.grad_q.update(fits.grad_q, flows, scene),
            grad_ratio=critics.grad_ratio.update(fits.grad_ratio, values, scene),
        )

    def follow(self, fits: Four, q: Array | None, ratio: Array | None, scene: Scene) -> Four:
        return fits

    def _surrogate(self, w: optax.Params, tables: Four, fits: Four, scene: Scene) -> Array:
        """A number whose derivative in `w` is G_DR."""
        q, ratio, ratio_fix, q_fix = tables
        return estimators.adjoint_surrogate(scene.under(w), q, ratio, q_fix, ratio_fix)

    def _terms(self, tables: Four, critics: Four[Critic]) -> Four:
        """The tables that the gradient is made of."""
        return tables

    def _density(self, ratio: Array | None) -> Array | None:
        # A negative weight would make Critic III's equation unstable.
        return jnp.maximum(ratio, 0) if self.log_form and ratio is not None else None


class Pathwise(Adjoint):
    """The same gradient by reparameterisation: grad Qbar(s) = E[grad Q(s, a(w, noise))]."""

    def _surrogate(self, w: optax.Params, tables: Four, fits: Four, scene: Scene) -> Array:
        batch, critics = scene.batch, scene.source.critics
        assert batch.rows is not None
        moved = batch.replace(rows=batch.rows._replace(inputs=scene.source.policy.inputs(w)))
        q = critics.q.read(fits.q, scene._replace(batch=moved))
        q_fix = critics.grad_ratio.read(fits.grad_ratio, scene._replace(batch=moved))
        return estimators.adjoint_surrogate(batch, q, tables.ratio, q_fix, tables.grad_q)


class Forward(Adjoint):
    """Critics II and III as the paper has them: one pair for each direction of w."""

    def init(self, fits: Four, params: optax.Params) -> Four:
        repeat = jax.vmap(lambda x: x, None, _axes(fits), axis_size=optax.tree.size(params))
        return Four(fits.q, fits.ratio, *repeat(fits[2:]))

    def gradient(
        self, fits: Four, q: Array | None, ratio: Array | None, scene: Scene
    ) -> tuple[optax.Params, Four]:
        batch, critics, density = scene.batch, scene.source.critics, self._density(ratio)
        flat, unflatten = ravel_pytree(scene.params)

        def targets(flat: Array) -> tuple[Array, Array]:
            moved = scene.under(unflatten(flat))
            ahead = jnp.zeros_like(batch.rewards) if q is None else moved.ahead(q)
            return ahead, estimators.inflow(moved, ratio)

        def along(direction: Array, grad_q: Iterate, grad_ratio: Iterate) -> tuple[Array, ...]:
            d_q = _component(critics.grad_q.read(grad_q, scene), direction)
            d_ratio = _component(critics.grad_ratio.read(grad_ratio, scene), direction)
            if density is not None and d_ratio is not None:
                d_ratio *= density
            rewards, mass = jax.jvp(targets, (flat,), (direction,))[1]
            return (
                estimators.forward_correction(batch, q, ratio, d_q, d_ratio),
                critics.grad_q.update(grad_q, value_equation(batch, rewards), scene),
                critics.grad_ratio.update(grad_ratio, flow_equation(batch, mass, density), scene),
            )

        def surrogate(w: optax.Params) -> Array:
            return estimators.adjoint_surrogate(scene.under(w), q, ratio, None, None)

        axes, directions = (0, *_axes(fits)), jnp.eye(flat.size, dtype=flat.dtype)
        correction, *updated = jax.vmap(along, axes, axes)(directions, *fits[2:])
        plain = jax.grad(surrogate)(scene.params)
        return optax.tree.add(plain, unflatten(correction)), Four(fits.q, fits.ratio, *updated)


def _axes(fits: Four) -> tuple[tuple | int, ...]:
    """Where the last two fits count the directions. These share `lstd`'s matrix."""
    return tuple(Iterate._make([0, 0, None]) if isinstance(fit, Iterate) else 0 for fit in fits[2:])


def _component(table: Array | None, direction: Array) -> Array | None:
    """A critic's table in one direction. A `Given` holds all of them, after its first two axes."""
    if table is None or table.ndim == 2:
        return table
    return jnp.sum(table.reshape(*table.shape[:2], -1) * direction[None, None], -1)
