"""The `Stream` that takes one step in an environment, and then draws from its buffer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.online.basis import on_rows
from jaxoffpac.algorithms.dr_offpac.online.buffer import Buffer
from jaxoffpac.algorithms.dr_offpac.parts import Source
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.dr_offpac.streams import ObservedStream
from jaxoffpac.algorithms.dr_offpac.summary import Returns, Summary
from jaxoffpac.models.heads import Head
from jaxoffpac.problems.environments import Position, World
from jaxoffpac.problems.simulator import Move

# What the random walk's rewards count for in the statistics, in steps of the run's own.
PRIOR_STEPS = 1_000
# Stands for the extremes of a kind of reward that has not been seen. A state has to be finite.
FAR = 1e30
# The pull towards the first policy keeps a run exploring. It is in spreads of the return, which
# grow with the horizon while one action's advantage does not; so it has a cap, in reward ranges.
PENALTY, MOST_PENALTY = 0.001, 0.005


class Memory(NamedTuple):
    position: Position
    buffer: Buffer
    returns: Returns
    """About as many of the latest rewards as the buffer holds."""


class Replay(struct.PyTreeNode):
    world: World
    head: Head
    returns: Returns
    """What random actions earn."""
    reader: type[ObservedStream] = struct.field(pytree_node=False)
    """The kind of stream that makes a batch of a buffer."""
    batch_size: int = struct.field(pytree_node=False)
    table_size: int = struct.field(pytree_node=False)
    buffer_size: int = struct.field(pytree_node=False)

    def noise_size(self, settings: Settings) -> int:
        reader = jax.eval_shape(lambda key: self._reading(self.init(key).buffer), jax.random.key(0))
        return self._acting_words + reader.noise_size(settings)

    def init(self, key: Array) -> Memory:
        position, action = self.world.begin(key), self.head.mode(jnp.zeros(self.head.outputs))
        buffer = Buffer.begin(self.buffer_size, self.world.observe(position), action)
        returns = jax.tree.map(lambda leaf: jnp.clip(leaf, -FAR, FAR), self.returns)
        return Memory(position, buffer, returns)

    def draw(
        self, memory: Memory, words: Array, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[Memory, Batch, Source]:
        acting, drawing = jnp.split(words, [self._acting_words])
        memory, move = self._act(memory, acting, params, source)
        source = source.replace(summary=_brought_up_to(source, memory.returns))
        # The policy that is optimised is the one that acts, with no logged one mixed in.
        unmixed = settings.replace(behaviour_share=0.0)
        _, batch, source = self._reading(memory.buffer).draw(None, drawing, params, source, unmixed)
        batch = batch.replace(curves={"reward": move.reward, "episode_ends": move.ended})
        return memory, batch, source.replace(critics=on_rows(source.critics, batch))

    def _reading(self, buffer: Buffer) -> ObservedStream:
        logged = buffer.observations, jnp.arange(self.buffer_size), buffer.actions
        return self.reader(buffer, self.batch_size, self.table_size, *logged)  # pyright: ignore

    @property
    def _acting_words(self) -> int:
        return self.head.noise_size + self.world.noise_size

    def _act(
        self, memory: Memory, words: Array, params: optax.Params, source: Source
    ) -> tuple[Memory, Move]:
        action_words, world_words = jnp.split(words, [self.head.noise_size])
        model, here = source.policy.model, self.world.observe(memory.position)
        action = self.head.sample(model.apply(params, model.encode(here)), action_words)
        move = self.world.move(memory.position, action, world_words)
        following = self.world.observe(move.position)
        buffer = memory.buffer.add(here, self.head.standardised(action), move, following)
        rate = 1 / (PRIOR_STEPS + buffer.transitions.filled)
        returns = _with_step(memory.returns, move, rate)
        return Memory(move.position, buffer, returns), move


def _with_step(returns: Returns, move: Move, rate: Array) -> Returns:
    """Running means, in which the newest step has the share `rate`."""
    alike = jnp.stack([~move.terminated, move.terminated])
    shares = returns.shares + rate * (alike - returns.shares)
    own, gap = jnp.where(alike, rate / jnp.maximum(shares, rate), 0), move.reward - returns.means
    variances = (1 - own) * (returns.deviations**2 + own * gap**2)
    return returns.replace(
        shares=shares,
        means=returns.means + own * gap,
        # The root's slope at 0 would make every gradient through training NaN.
        deviations=jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0),
        lowest=jnp.where(alike, jnp.minimum(returns.lowest, move.reward), returns.lowest),
        highest=jnp.where(alike, jnp.maximum(returns.highest, move.reward), returns.highest),
    )


def _brought_up_to(source: Source, returns: Returns) -> Summary:
    summary, lowest, highest = source.summary, jnp.min(returns.lowest), jnp.max(returns.highest)
    reward_range = jnp.maximum(summary.reward_range, highest - lowest)
    spread = returns.moments(source.gamma)[1]
    return summary.replace(
        reward_range=reward_range,
        penalty=jnp.minimum(PENALTY, MOST_PENALTY * reward_range / spread),
        largest_reward=jnp.maximum(summary.largest_reward, jnp.maximum(highest, -lowest)),
        continuing_share=1 - returns.shares[1],
        returns=returns,
    )
