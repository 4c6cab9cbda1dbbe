"""The `Actor` that adds an entropy term, whose weight tunes itself (Haarnoja et al., 2018)."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.parts import Actor, Scene, State
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.backend.noise import Noise

# In spreads of the return. The first is high, so that a run begins by acting at random.
FIRST_WEIGHT, WEIGHTS = 0.1, (1e-6, 1.0)
# What the weight's logarithm moves by at each update, for each unit that the target is missed by.
TUNING_STEP = 0.02


class Entropic(struct.PyTreeNode):
    """The term is in the actor's objective alone, so the critics remain those of the policy.

    With discrete actions it includes a log barrier (Agarwal et al., 2021). Without that, an action
    that the softmax has once ruled out gets no gradient, however good Q finds it later.
    """

    actor: Actor

    def init(self, state: State, settings: Settings) -> State:
        first = None if settings.entropy is None else jnp.asarray(math.log(FIRST_WEIGHT))
        return self.actor.init(state._replace(log_temperature=first), settings)

    def update(self, state: State, gradient: optax.Params, scene: Scene, noise: Noise) -> State:
        if state.log_temperature is None:
            return self.actor.update(state, gradient, scene, noise)
        policy, summary = scene.source.policy, scene.source.summary
        head, shares = policy.policy.head, summary.state_shares[policy.skipped :]

        def entropy(params: optax.Params) -> tuple[Array, Array]:
            outputs = policy.outputs(params)
            return jnp.sum(shares * (head.entropy(outputs) + head.barrier(outputs))), outputs

        slope, outputs = jax.grad(entropy, has_aux=True)(state.params)
        found = jnp.sum(shares * head.entropy(outputs))
        weight = jnp.exp(state.log_temperature) * scene.source.q_moments[1] / summary.reward_range
        target, unit = (
            jnp.sum(shares * x) for x in head.entropy_target(outputs, scene.settings.entropy)
        )
        miss = jnp.clip((target - found) / jnp.maximum(unit, 1e-6), -1, 1)
        tuned = jnp.clip(state.log_temperature + TUNING_STEP * miss, *map(math.log, WEIGHTS))
        gradient = optax.tree.add_scale(gradient, weight, slope)
        return self.actor.update(state._replace(log_temperature=tuned), gradient, scene, noise)
