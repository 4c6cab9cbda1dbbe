"""The loop that SAC and DQN share: act, store, and learn from what is stored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxoffpac.algorithms.base import Algorithm, Info, count, number
from jaxoffpac.algorithms.baselines.sources import Source
from jaxoffpac.algorithms.baselines.twin_critics import Minibatch
from jaxoffpac.algorithms.online.acting import Actors, episode_curves
from jaxoffpac.algorithms.online.buffer import Buffer, buffer_size_for
from jaxoffpac.backend.noise import Noise
from jaxoffpac.backend.sampling import take
from jaxoffpac.models.heads import restricted
from jaxoffpac.models.networks import apply_rows
from jaxoffpac.problems.environments.world import Position


class State(NamedTuple):
    networks: Any
    """The algorithm's networks, of which `params` is the one that acts."""
    positions: Position
    buffer: Buffer

    @property
    def params(self) -> optax.Params:
        return self.networks.params


class Replaying(Algorithm[Source, State]):
    """A subclass writes `prepare`, `begin`, `explore` and `update`."""

    num_envs: int = count(1, high=2**16)
    """How many copies of the environment each run steps in one round."""
    updates_per_step: int = count(1, high=1_000)
    """Updates after each round."""
    batch_size: int = count(256, high=2**22)
    """Transitions in an update."""
    buffer_size: int | None = count(None, high=2**24)
    """How many of the latest transitions are replayed. Default: 50,000, or fewer large ones."""
    warm_up: float = number(1_000.0)
    """For how many steps a run acts, with its untrained networks, before it learns."""
    target_step: float = number(0.005, high=1)
    """The Polyak coefficient tau of the target networks' update."""

    def begin(self, key: Array, source: Source) -> Any:
        """The first `networks`."""
        raise NotImplementedError

    def explore(self, outputs: Array, words: Array, steps: Array, source: Source) -> Array:
        """An action for each row of the acting network's outputs, after `steps` transitions."""
        raise NotImplementedError

    def update(self, networks: Any, batch: Minibatch, words: Array, source: Source) -> Any:
        """The next `networks`. `words` are random `uint32`s, (N, `words_per_transition`)."""
        raise NotImplementedError

    def words_per_transition(self, source: Source) -> int:
        return 0

    def init(self, key: Array, source: Source) -> State:
        networks_key, world_key = jax.random.split(key)
        positions, head = self._actors(source).init(world_key, None).positions, source.policy.head
        size = buffer_size_for(self.buffer_size, self.num_envs, source.layout.size)
        buffer = Buffer.begin(size, positions.view, head.mode(jnp.zeros(head.outputs)))
        return State(self.begin(networks_key, source), positions, buffer)

    def step(self, state: State, noise: Noise, source: Source) -> tuple[State, Info]:
        actors, here, steps = self._actors(source), state.positions.view, noise.step * self.num_envs
        acting, learning = jnp.split(noise.words, [actors.noise_size(None)])
        choosing, moving, _ = actors.shared_out(acting)
        outputs = apply_rows(source.policy.model, state.params, source.world.encode(here))
        actions = self.explore(restricted(outputs, here.allowed), choosing, steps, source)
        moves = actors.move(state.positions, actions, moving)
        buffer = state.buffer.add(here, source.policy.head.standardised(actions), moves)

        def update(networks: Any, words: Array) -> tuple[Any, None]:
            batch = _minibatch(buffer, words[0], source)
            updated = self.update(networks, batch, words[1:].T, source)
            # On a GPU a branch would wait for the host.
            return optax.tree.where(steps >= self.warm_up, updated, networks), None

        each = learning.reshape(self.updates_per_step, -1, self.batch_size)
        networks, _ = jax.lax.scan(update, state.networks, each)
        return State(networks, moves.position, buffer), episode_curves(moves)

    def noise_size(self, source: Source) -> int:
        per_update = (1 + self.words_per_transition(source)) * self.batch_size
        return self._actors(source).noise_size(None) + self.updates_per_step * per_update

    def transitions_per_step(self, source: Source) -> int:
        return self.num_envs

    def memory_advice(self) -> str:
        return "Use a smaller buffer_size or batch_size."

    def _actors(self, source: Source) -> Actors:
        return Actors(source.world, self.num_envs)


def _minibatch(buffer: Buffer, words: Array, source: Source) -> Minibatch:
    slots, encode = buffer.transitions.draw(words), source.world.encode
    here, there = buffer.before(slots), buffer.after(slots)
    actions, rewards, continues = (
        take(column, slots) for column in (buffer.actions, buffer.rewards, buffer.continues)
    )
    outcome = rewards, source.gamma * continues, encode(there)
    return Minibatch(encode(here), actions, *outcome, here.allowed, there.allowed)
