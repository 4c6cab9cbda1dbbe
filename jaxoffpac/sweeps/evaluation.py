"""The return of a policy's likeliest actions, on fresh episodes of an environment."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxoffpac.errors import InputError
from jaxoffpac.models.heads import Categorical, Head
from jaxoffpac.models.layouts import Layout
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.problems.environments import Environment

MAX_EPISODES, MAX_HORIZON = 2**16, 2**31 - 1


class Evaluation(struct.PyTreeNode):
    environment: Environment
    episodes: int = struct.field(pytree_node=False)
    horizon: np.ndarray

    @classmethod
    def build(cls, environment: Environment, policy: Any, episodes: int, horizon: int) -> Self:
        """Refuse a policy that was made for other observations or actions."""
        if isinstance(policy, ObservedPolicy):
            size = Layout.of(jax.eval_shape(environment.reset, jax.random.key(0))[1]).size
            ours, theirs = (
                _described(policy.head, len(policy.scaling.centre)),
                _described(environment.head, size),
            )
            if ours != theirs:
                raise InputError(f"evaluate has {theirs}, and the problem has {ours}.")
        return cls(environment, episodes, np.asarray(horizon, np.int32))

    def __call__(self, policy: Any, params: optax.Params, key: Array) -> Array:
        environment, (first_key, later_key) = self.environment, jax.random.split(key)

        def step(carry: tuple) -> tuple:
            time, states, observations, going, returns = carry
            allowed = jax.vmap(environment.mask)(states) if environment.allowed else None
            actions = likeliest(policy, params, observations, allowed, environment.head)
            keys = jax.random.split(jax.random.fold_in(later_key, time), self.episodes)
            *reached, rewards, terminated, truncated = jax.vmap(environment.step)(
                keys, states, actions
            )
            rewards, terminated, truncated = map(jnp.ravel, (rewards, terminated, truncated))
            returns += jnp.where(going, rewards - terminated * environment.termination_penalty, 0)
            going &= ~jnp.logical_or(terminated, truncated)
            reached = jax.tree.map(
                lambda x, like: x.reshape(like.shape), reached, [states, observations]
            )
            # An episode that has ended stands still, since its environment may not go further.
            kept = jax.vmap(optax.tree.where)(going, reached, [states, observations])
            return time + 1, *kept, going, returns

        begun = jax.vmap(environment.reset)(jax.random.split(first_key, self.episodes))
        first = 0, *begun, jnp.ones(self.episodes, bool), jnp.zeros(self.episodes)
        last = jax.lax.while_loop(lambda now: (now[0] < self.horizon) & now[3].any(), step, first)
        return last[-1].mean()


def likeliest(
    policy: Any, params: optax.Params, observations: Any, allowed: Array | None, head: Head
) -> Array:
    """A batch of actions as an environment takes them. A user's `act` may number its `Choices`."""
    actions = policy.act(params, observations, *[allowed] * (allowed is not None))
    return head.decoded(actions) if actions.ndim == 1 else actions


def _described(head: Any, inputs: int) -> str:
    kind = "discrete" if isinstance(head, Categorical) else "continuous"
    count = head.outputs if kind == "discrete" else head.noise_size
    return f"{inputs} numbers in an observation and {count} {kind} actions"
