"""The `Actor`s: an optimiser's step, and what can be wrapped around it."""

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxoffpac.algorithms.dr_offpac.parts import Actor, Scene, State
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.optimisers import Optimiser
from jaxoffpac.backend.noise import Noise

# In an average of t iterates, the mean age is t / (1 + this).
RECENCY = 4.0


class Ascent(struct.PyTreeNode):
    optimiser: Optimiser = struct.field(pytree_node=False)

    def init(self, state: State, settings: Settings) -> State:
        return state._replace(optimizer=self.optimiser.init(state.params, settings))

    def update(self, state: State, gradient: optax.Params, scene: Scene, noise: Noise) -> State:
        params, optimizer = self.optimiser.ascend(
            state.params, state.optimizer, gradient, scene.settings, scene.pace
        )
        return state._replace(params=params, optimizer=optimizer)


class Penalised(struct.PyTreeNode):
    """Subtracts `kl_penalty` times the divergence from the initial policy."""

    actor: Actor

    def init(self, state: State, settings: Settings) -> State:
        return self.actor.init(state, settings)

    def update(self, state: State, gradient: optax.Params, scene: Scene, noise: Noise) -> State:
        source, summary, penalty = scene.source, scene.source.summary, scene.settings.kl_penalty
        if penalty is None and summary.penalty is not None:
            penalty = summary.penalty * source.q_moments[1] / summary.reward_range
        if penalty is not None:
            shares = penalty * summary.state_shares
            pull = jax.grad(lambda w: jnp.sum(shares * source.policy.divergence(w)))(state.params)
            gradient = optax.tree.sub(gradient, pull)
        return self.actor.update(state, gradient, scene, noise)


class RandomIterate(struct.PyTreeNode):
    """Keeps one iterate, drawn uniformly from all so far with the step's last two words."""

    actor: Actor

    def init(self, state: State, settings: Settings) -> State:
        return self.actor.init(state._replace(drawn=state.params), settings)

    def update(self, state: State, gradient: optax.Params, scene: Scene, noise: Noise) -> State:
        chance = (noise.words[-1] + noise.words[-2] * 2.0**-32) * 2.0**-32
        drawn = optax.tree.where(chance * (noise.step + 1) <= 1, state.params, state.drawn)
        return self.actor.update(state._replace(drawn=drawn), gradient, scene, noise)


class Averaged(struct.PyTreeNode):
    """Keeps a polynomial-decay average of the iterates (Shamir and Zhang, 2013).

    Where actions are nearly tied the policy follows Q's errors, which come and go.
    """

    actor: Actor

    def init(self, state: State, settings: Settings) -> State:
        return self.actor.init(state._replace(drawn=optax.tree.cast(state.params, float)), settings)

    def update(self, state: State, gradient: optax.Params, scene: Scene, noise: Noise) -> State:
        state = self.actor.update(state, gradient, scene, noise)
        assert state.drawn is not None
        share = RECENCY / (RECENCY + noise.step)
        return state._replace(drawn=optax.incremental_update(state.params, state.drawn, share))
