"""Users' own JAX environments, and gymnax's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.backend.noise import as_key
from jaxoffpac.errors import InputError, import_extra
from jaxoffpac.models.networks import Scaling
from jaxoffpac.problems.programs import Identified, program_of
from jaxoffpac.problems.simulator import Move

if TYPE_CHECKING:
    from gymnax.environments import environment as gymnax_types

EXPLORING_STEPS = 10_000


class Environment(struct.PyTreeNode):
    """An environment as two pure functions. Its state is any pytree of arrays."""

    reset: Callable[[Array], tuple[ArrayTree, Array]] = struct.field(pytree_node=False)
    """key -> (state, observation)."""
    step: Callable[..., tuple[ArrayTree, Array, Array, Array, Array]] = struct.field(
        pytree_node=False
    )
    """(key, state, action) -> (state, observation, reward, terminated, truncated). The observation
    is the one before any reset; restarting is the library's job."""
    actions: int | tuple[ArrayLike, ArrayLike] = struct.field(pytree_node=False)
    """How many there are, or the (low, high) bounds of a vector of continuous ones."""
    termination_penalty: float = 0.0
    gamma: float = struct.field(pytree_node=False, default=0.99)
    """The discount, for algorithms that maximise a return."""

    def __post_init__(self) -> None:
        # Static fields are hashed, which arrays cannot be.
        object.__setattr__(self, "gamma", checks.discount(self.gamma))
        match self.actions:
            case (low, high):
                both = np.broadcast_arrays(np.ravel(low), np.ravel(high))
                bounds = tuple(tuple(bound.tolist()) for bound in both)
                object.__setattr__(self, "actions", bounds)
            case count if not checks.is_count(count):
                raise InputError(f"actions is {self.actions!r}; expected a count or (low, high).")

    @classmethod
    def from_gymnax(
        cls,
        environment: "str | gymnax_types.Environment",
        params: "gymnax_types.EnvParams | None" = None,
        *,
        gamma: float = 0.99,
    ) -> Self:
        """Adapt a gymnax environment, or its id. Its time limit truncates."""
        if isinstance(environment, str):
            gymnax = import_extra("gymnax", "gymnax")
            try:
                made = gymnax.make(environment)[0]
            except ValueError as error:
                raise InputError(f"gymnax cannot make '{environment}': {error}") from error
            return cls.from_gymnax(made, params, gamma=gamma)
        params = environment.default_params if params is None else params

        def reset(key: Array) -> tuple[ArrayTree, Array]:
            observation, state = environment.reset(key, params)
            return state, observation

        def step(key: Array, state: "gymnax_types.EnvState", action: Array) -> tuple:
            returned = environment.step(key, state, action, params)
            if len(returned) != 6:
                raise InputError("Before 1.0, gymnax makes a time limit look terminal. Upgrade it.")
            _, state, reward, terminated, truncated, info = returned
            return state, info["final_observation"], reward, terminated, truncated

        space = environment.action_space(params)
        if hasattr(space, "n"):
            return cls(reset, step, int(space.n), gamma=gamma)
        low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
        return cls(reset, step, (low, high), gamma=gamma)

    def with_termination_penalty(self, penalty: float) -> Self:
        """A copy that subtracts `penalty` from the reward of every terminating step."""
        return self.replace(termination_penalty=checks.numbers("termination_penalty", penalty))

    def identified(self) -> Self:
        """A copy that equals any other that computes the same, so that `jit` compiles one."""
        if isinstance(self.step, Identified):
            return self

        def transition(key: Array) -> object:
            state, observation = self.reset(key)
            action = random_action(self, key)
            return state, observation, self.step(jax.random.fold_in(key, 1), state, action)

        program = program_of(transition, jax.random.key(0))
        reset, step = (Identified(program, function) for function in (self.reset, self.step))
        return self.replace(reset=reset, step=step)

    def check_discount(self, gamma: float) -> None:
        """Refuse a discount under which the return has no end in sight."""
        if checks.discount(gamma) == 1 and not np.any(_explore(self.identified())[2].terminated):
            raise InputError(
                f"gamma is 1, but no episode terminated in {EXPLORING_STEPS:,} random steps, and a "
                "time limit does not end the return. Use a gamma below 1."
            )


class Position(NamedTuple):
    state: ArrayTree
    observation: Array


class World(struct.PyTreeNode):
    """An environment that restarts when it ends, with the methods of a `Simulator`."""

    environment: Environment
    scaling: Scaling | None
    noise_size: ClassVar[int] = 2

    @classmethod
    def explored(cls, environment: Environment) -> tuple[Self, np.ndarray]:
        """The world, scaled to the observations that random actions produce, and their rewards."""
        observations, _, moves = explore(environment := environment.identified())
        return cls(environment, Scaling.of(observations)), np.asarray(moves.reward)

    def begin(self, key: Array) -> Position:
        state, observation = self.environment.reset(key)
        return Position(jax.tree.map(jnp.asarray, state), jnp.ravel(observation).astype(float))

    def restart(self, words: Array) -> Position:
        return self.begin(as_key(words))

    def observe(self, position: Position) -> Array:
        return position.observation if self.scaling is None else self.scaling(position.observation)

    def move(self, position: Position, action: Array, words: Array) -> Move[Position]:
        step_key, reset_key = jax.random.split(as_key(words))
        returned = self.environment.step(step_key, position.state, action)
        if len(returned) != 5:
            raise InputError(
                "An environment's step must return (state, observation, reward, terminated, "
                f"truncated), and this one returns {len(returned)} values."
            )
        state, observation, *scalars = returned
        reward, terminated, truncated = (jnp.reshape(scalar, ()) for scalar in scalars)
        reached, fresh = Position(state, jnp.ravel(observation)), self.begin(reset_key)
        ended = jnp.logical_or(terminated, truncated)
        return Move(
            reward - terminated * self.environment.termination_penalty,
            # A time limit is no part of the task, so its step bootstraps from where it arrived.
            self.observe(optax.tree.where(terminated, fresh, reached)),
            optax.tree.where(ended, fresh, reached),
            ended.astype(float),
            terminated.astype(bool),
        )


def random_action(environment: Environment, key: Array) -> Array:
    actions = jnp.array(environment.actions)
    if actions.ndim == 0:
        return jax.random.randint(key, (), 0, actions)
    low, high = actions
    return jax.random.uniform(key, low.shape, minval=low, maxval=high)


def explore(environment: Environment) -> tuple[np.ndarray, np.ndarray, Move]:
    """The observations, actions and moves of one walk with random actions, on the host."""
    observations, actions, moves = jax.device_get(_explore(environment.identified()))
    observations = checks.numbers("The environment's observations", observations)
    rewards = checks.numbers("The environment's rewards", moves.reward)
    return observations, actions, moves._replace(reward=rewards)


@jax.jit
def _explore(environment: Environment) -> tuple[Array, Array, Move]:
    world = World(environment, None)

    def step(position: Position, key: Array) -> tuple[Position, tuple[Array, Array, Move]]:
        action_key, world_key = jax.random.split(key)
        action = random_action(environment, action_key)
        move = world.move(position, action, jax.random.bits(world_key, (2,), jnp.uint32))
        return move.position, (position.observation, action, move._replace(position=None))

    keys = jax.random.split(jax.random.key(0), EXPLORING_STEPS + 1)
    return jax.lax.scan(step, world.begin(keys[0]), keys[1:])[1]
