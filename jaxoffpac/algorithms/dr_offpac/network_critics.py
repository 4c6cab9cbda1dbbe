"""The `Critic`s that are networks, or linear in fixed features of real-valued inputs.

They solve the same equations as any other, with the gradient of their output as the features and
Adam in place of whitening.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.critics import step_size
from jaxoffpac.algorithms.dr_offpac.equations import Equation
from jaxoffpac.algorithms.dr_offpac.parts import Four, Scene, Source
from jaxoffpac.algorithms.optimisers import scale_by_adam
from jaxoffpac.models.pair_models import Network

ADAM = optax.flatten(scale_by_adam(b2=0.99, eps=1e-12))
# Q_fix learns what Q has missed, which is much smaller than Q.
FIX_SHARE = 0.1
RATIO_FIX_REACH = 0.5


class Fit(NamedTuple):
    params: optax.Params
    moments: optax.OptState
    target: optax.Params = ()
    """A value critic's trailing average of `params`."""


class NetworkCritic(struct.PyTreeNode):
    model: Network
    role: str = struct.field(pytree_node=False)
    nested: bool = struct.field(pytree_node=False, default=False)
    solver: str = struct.field(pytree_node=False, default="adam")
    """Which default step size it takes."""
    clip: float = struct.field(pytree_node=False, default=10.0)
    """The default `ratio_clip`."""
    target_step: float = struct.field(pytree_node=False, default=0.03)
    """The default of that setting."""

    def init(self, key: Array, source: Source) -> Fit:
        params = self.model.init(key)
        return Fit(params, ADAM.init(params))

    def read(self, fit: Fit, scene: Scene) -> Array:
        return self._values(self._outputs(fit.params, scene), scene)

    def update(self, fit: Fit, equation: Equation, scene: Scene) -> Fit:
        """Move the values at the logged pairs towards what the equation makes of those held."""
        outputs, pull = jax.vjp(lambda params: self._outputs(params, scene), fit.params)
        held, own = self._held(fit, scene), self._values(outputs, scene)
        (error,) = pull(equation.residual(held) + scene.batch.spread(1.0) * (held - own))
        step = step_size(scene.settings, self.role, self.solver, equation.flow)
        direction, moments = ADAM.update(error, fit.moments)
        step = step if scene.pace is None else step * scene.pace
        return Fit(optax.tree.add_scale(fit.params, step, direction), moments, fit.target)

    def _outputs(self, params: optax.Params, scene: Scene) -> Array:
        """The table whose gradient serves as the features."""
        raise NotImplementedError

    def _values(self, outputs: Array, scene: Scene) -> Array:
        raise NotImplementedError

    def _held(self, fit: Fit, scene: Scene) -> Array:
        """The values that the equation bootstraps from."""
        return self.read(fit, scene)


class ValueNetwork(NetworkCritic):
    """Q, in the units of the data's returns. It is read through its target network."""

    def init(self, key: Array, source: Source) -> Fit:
        fit = super().init(key, source)
        return fit._replace(target=fit.params)

    def read(self, fit: Fit, scene: Scene) -> Array:
        return self._values(self.model.apply(fit.target, scene.batch.rows), scene)

    def update(self, fit: Fit, equation: Equation, scene: Scene) -> Fit:
        chosen = scene.settings.target_step
        share = self.target_step if chosen is None else chosen
        target = optax.incremental_update(fit.params, fit.target, share)
        return super().update(fit, equation, scene)._replace(target=target)

    def _outputs(self, params: optax.Params, scene: Scene) -> Array:
        return self.model.apply(params, scene.batch.rows, others=False)

    def _values(self, outputs: Array, scene: Scene) -> Array:
        level, spread = scene.source.q_moments
        return level + spread * outputs

    def _held(self, fit: Fit, scene: Scene) -> Array:
        updates = optax.tree.get(fit.moments, "count").astype(float)
        return scene.source.objective.bootstrapped(self.read(fit, scene), updates, scene.source)


class ValueFixNetwork(ValueNetwork):
    """Q_fix, in smaller units."""

    def _values(self, outputs: Array, scene: Scene) -> Array:
        return self._unit(scene.source) * outputs

    def _held(self, fit: Fit, scene: Scene) -> Array:
        return jnp.clip(self.read(fit, scene), -self._unit(scene.source), self._unit(scene.source))

    def _unit(self, source: Source) -> Array:
        return FIX_SHARE * source.q_moments[1]


class RatioNetwork(NetworkCritic):
    """rho, as the exponential of an output that stays within log `ratio_clip` of 0."""

    def read(self, fit: Fit, scene: Scene) -> Array:
        ratio, ending = super().read(fit, scene), scene.source.summary.returns.shares[1]
        # E[rho] = 1 only where nothing terminates.
        return ratio / jnp.where(ending == 0, jnp.sum(scene.batch.spread(1.0) * ratio), 1)

    def _outputs(self, params: optax.Params, scene: Scene) -> Array:
        chosen = scene.settings.ratio_clip
        reach = jnp.log(self.clip if chosen is None else chosen)
        return _within(self.model.apply(params, scene.batch.rows), reach)

    def _values(self, outputs: Array, scene: Scene) -> Array:
        return jnp.exp(outputs)


class RatioFixNetwork(NetworkCritic):
    """rho_fix, as a bounded multiple of the ratio, so that their sum stays positive."""

    def _outputs(self, params: optax.Params, scene: Scene) -> Array:
        return _within(self.model.apply(params, scene.batch.rows), RATIO_FIX_REACH)

    def _values(self, outputs: Array, scene: Scene) -> Array:
        return outputs if scene.ratio is None else jnp.abs(scene.ratio) * outputs


def network_critic(role: str, model: Network) -> NetworkCritic:
    kinds = Four(ValueNetwork, RatioNetwork, RatioFixNetwork, ValueFixNetwork)
    return getattr(kinds, role)(model, role)


def _within(values: Array, reach: Array | float) -> Array:
    """Squashed into (-reach, reach). It flattens more slowly than tanh, so a value can return."""
    return reach * values * jax.lax.rsqrt(reach**2 + values**2 + 1e-12)
