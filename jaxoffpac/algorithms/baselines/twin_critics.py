"""Two networks for Q, the lower of which gives the targets (Fujimoto et al., 2018)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.models.heads import Gaussian, Head
from jaxoffpac.models.layouts import Layout
from jaxoffpac.models.networks import (
    Architecture,
    ObservationModel,
    Scaling,
    apply_rows,
    observation_model,
)


class Minibatch(NamedTuple):
    """N transitions. Observations and continuous actions are standardised."""

    observations: Array
    actions: Array
    rewards: Array
    discounts: Array
    successors: Array
    allowed: Array | None = None
    next_allowed: Array | None = None


class TwinCritics(struct.PyTreeNode):
    """Q(s, a) networks with a continuous action as an input. A *choice* is one such action."""

    model: ObservationModel

    def init(self, key: Array) -> optax.Params:
        return jax.vmap(self.model.init)(jax.random.split(key))

    def values(self, params: optax.Params, observations: Array, choices: Array) -> Array:
        """(2, N): each network's value of the choices."""
        return self._outputs(params, jnp.c_[observations, choices])[..., 0]

    def min_q(self, params: optax.Params, observations: Array, choices: Array) -> Array:
        return jnp.minimum(*self.values(params, observations, choices))

    def loss(self, params: optax.Params, batch: Minibatch, targets: Array) -> Array:
        """Half the mean squared error at the logged actions, summed over the two networks."""
        values = self.values(params, batch.observations, self._choices(batch.actions))
        return jnp.sum((values - targets[None]) ** 2) / (2 * len(targets))

    def _choices(self, actions: Array) -> Array:
        return actions

    def _outputs(self, params: optax.Params, inputs: Array) -> Array:
        return jax.vmap(apply_rows, (None, 0, None))(self.model, params, inputs)


class DiscreteTwinCritics(TwinCritics):
    """With an output for each action. A *choice* is a row of probabilities."""

    def values(self, params: optax.Params, observations: Array, choices: Array) -> Array:
        return jnp.sum(choices[None] * self._outputs(params, observations), -1)

    def min_q(self, params: optax.Params, observations: Array, choices: Array) -> Array:
        return jnp.sum(choices * jnp.minimum(*self._outputs(params, observations)), -1)

    def _choices(self, actions: Array) -> Array:
        return jax.nn.one_hot(actions, self.model.outputs)


def twin_critics(architecture: Architecture, head: Head, layout: Layout) -> TwinCritics:
    if isinstance(head, Gaussian):
        kind, inputs, outputs = TwinCritics, layout.size + head.noise_size, 1
    else:
        kind, inputs, outputs = DiscreteTwinCritics, layout.size, head.outputs
    return kind(observation_model(architecture, Scaling.identity(inputs), outputs, layout))
