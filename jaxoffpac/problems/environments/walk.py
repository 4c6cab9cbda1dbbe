"""A walk with random actions, which sets the scales of observations and rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxoffpac import checks
from jaxoffpac.backend.fusion import COMPILE_FAST, jit_with
from jaxoffpac.models.layouts import Layout
from jaxoffpac.problems.environments.environment import Environment
from jaxoffpac.problems.environments.world import Position, World

STEPS, FEWEST_STEPS = 10_000, 200
# Large observations get a shorter walk, so that it holds at most this many numbers.
MOST_NUMBERS = 2**24


class Walk(NamedTuple):
    """All seeds share it, and none learns from it."""

    observations: np.ndarray
    """(N, k), flattened."""
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    layout: Layout

    @property
    def weights(self) -> np.ndarray:
        return np.full(len(self.rewards), 1 / len(self.rewards))


def random_walk(environment: Environment) -> Walk:
    environment = environment.identified()
    layout = Layout.of(jax.eval_shape(environment.reset, jax.random.key(0))[1])
    steps = int(np.clip(MOST_NUMBERS // max(layout.size, 1), FEWEST_STEPS, STEPS))
    observations, actions, rewards, terminated = jax.device_get(_walk(steps, environment))
    observations = checks.numbers("The environment's observations", observations)
    rewards = checks.numbers("The environment's rewards", rewards)
    return Walk(observations, actions, rewards, terminated, layout)


@jit_with(COMPILE_FAST)
def _walk(steps: int, environment: Environment) -> tuple[Array, ...]:
    world = World(environment, None)

    def step(position: Position, key: Array) -> tuple[Position, tuple[Array, ...]]:
        action_key, world_key = jax.random.split(key)
        action = environment.random_action(action_key, position.state)
        move = world.move(position, action, jax.random.bits(world_key, (2,), jnp.uint32))
        return move.position, (world.observe(position), action, move.reward, move.terminated)

    keys = jax.random.split(jax.random.key(0), steps + 1)
    return jax.lax.scan(step, world.begin(keys[0]), keys[1:])[1]
