"""Acting in one or more copies of an environment."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.base import Info, WeightedSum
from jaxoffpac.backend.noise import uniform
from jaxoffpac.models.heads import restricted
from jaxoffpac.models.networks import MLP, Scaling, apply_rows
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.environments.walk import Walk, random_walk
from jaxoffpac.problems.environments.world import Position, World
from jaxoffpac.problems.simulator import Move

# The mean number of steps for which a random action is held.
HOLD = 12
DEFAULT_NETWORK = MLP((64, 64), normalised=True)

Standardise = Literal["arrays", "numbers"]


def scaled_world(environment: Environment, standardise: Standardise) -> tuple[World, Scaling, Walk]:
    """The world, scaled to the observations of a random walk; that scaling; and the walk."""
    walk = random_walk(environment := environment.identified())
    if standardise == "arrays":
        scaling = Scaling.of_arrays(walk.observations, walk.layout)
    else:
        scaling = Scaling.of(walk.observations)
    return World(environment, scaling), scaling, walk


def episode_curves(moves: Move) -> Info:
    """What a sweep records of one move, or of one in each environment."""
    assert moves.episode_return is not None
    assert moves.completed is not None
    return {
        "reward": jnp.mean(moves.reward),
        "episode_ends": jnp.mean(moves.ended),
        "return": WeightedSum(jnp.sum(moves.episode_return), jnp.sum(moves.completed, dtype=float)),
    }


class EnvStates(NamedTuple):
    """Each array has a first axis of environments."""

    positions: Position
    held: Array | None
    """The random words that the last actions were drawn with, if those may be used again."""


class Actors(struct.PyTreeNode):
    """One policy in `count` copies of a world.

    During a `warm_up` they act at random, and hold each action for a while. That travels much
    further than independent actions would.
    """

    world: World
    count: int = struct.field(pytree_node=False)

    def noise_size(self, warm_up: float | None) -> int:
        own = self.world.environment.head.noise_size + (warm_up is not None)
        return self.count * (own + self.world.noise_size)

    def init(self, key: Array, warm_up: float | None) -> EnvStates:
        world_key, action_key = jax.random.split(key)
        positions = jax.vmap(self.world.begin)(jax.random.split(world_key, self.count))
        shape = self.count, self.world.environment.head.noise_size
        held = None if warm_up is None else jax.random.bits(action_key, shape, jnp.uint32)
        return EnvStates(positions, held)

    def act(
        self,
        envs: EnvStates,
        policy: ObservedPolicy,
        params: optax.Params,
        words: Array,
        warm_up: float | None,
        steps: Array,
    ) -> tuple[EnvStates, Array, Move[Position]]:
        """The next states, the actions and their outcomes, after `steps` transitions."""
        fresh, moving, rest = self.shared_out(words)
        outputs = apply_rows(policy.model, params, self.world.observe(envs.positions))
        if warm_up is not None and envs.held is not None:
            fresh = jnp.where((steps < warm_up) & (uniform(rest) * HOLD >= 1), envs.held, fresh)
            outputs = jnp.where(steps < warm_up, 0, outputs)
        actions = policy.head.sample(restricted(outputs, envs.positions.view.allowed), fresh)
        moves = self.move(envs.positions, actions, moving)
        return EnvStates(moves.position, None if envs.held is None else fresh), actions, moves

    def shared_out(self, words: Array) -> list[Array]:
        """A round's words, with a row for each environment: for the action, the move, the rest."""
        own = self.world.environment.head.noise_size
        return jnp.split(words.reshape(self.count, -1), [own, own + self.world.noise_size], 1)

    def move(self, positions: Position, actions: Array, words: Array) -> Move[Position]:
        return jax.vmap(self.world.move)(positions, actions, words)
