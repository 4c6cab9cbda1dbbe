"""The latest transitions and start states of one run."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.parts import Source
from jaxoffpac.backend.sampling import take
from jaxoffpac.problems.simulator import Move

MAX_STARTS = 1_024


class Ring(struct.PyTreeNode):
    """Which of some slots are in use, when each new entry takes the place of the oldest."""

    size: int = struct.field(pytree_node=False)
    next: Array
    filled: Array

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(size, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def advanced(self, count: Array | int = 1) -> Self:
        filled = jnp.minimum(self.filled + count, self.size)
        return self.replace(next=(self.next + count) % self.size, filled=filled)

    def draw(self, words: Array) -> Array:
        return (words % self.filled.astype(jnp.uint32)).astype(jnp.int32)


class Buffer(struct.PyTreeNode):
    """It draws batches as a `Sampler` does, with `pairs` that number its transitions."""

    observations: Array
    """Each s, then each s', then each s0, then a row that is never read."""
    actions: Array
    rewards: Array
    continues: Array
    transitions: Ring
    starts: Ring

    @classmethod
    def begin(cls, size: int, start: Array, action: Array) -> Self:
        """Room for `size` transitions with actions like this one, and their first start state."""
        starts = Ring.empty(min(size, MAX_STARTS))
        observations = jnp.zeros((2 * size + starts.size + 1, len(start))).at[2 * size].set(start)
        actions = jnp.zeros((size, *action.shape), action.dtype)
        columns = actions, jnp.zeros(size), jnp.zeros(size, bool)
        return cls(observations, *columns, Ring.empty(size), starts.advanced())

    def add(self, here: Array, action: Array, move: Move, following: Array) -> Self:
        """With one more transition, and `following` as a start state if it ended an episode."""
        slot, size, ended = self.transitions.next, self.transitions.size, move.ended > 0
        start = 2 * size + jnp.where(ended, self.starts.next, self.starts.size)
        rows, seen = jnp.stack([slot, size + slot, start]), [here, move.successor, following]
        return self.replace(
            observations=self.observations.at[rows].set(jnp.stack(seen)),
            actions=self.actions.at[slot].set(action),
            rewards=self.rewards.at[slot].set(move.reward),
            continues=self.continues.at[slot].set(~move.terminated),
            transitions=self.transitions.advanced(),
            starts=self.starts.advanced(ended),
        )

    def draw(self, words: Array, start_words: Array, probs: Array, source: Source) -> Batch:
        drawn, size = self.transitions.draw(words), self.transitions.size
        return Batch(
            probs,
            pairs=drawn,
            rewards=take(self.rewards, drawn),
            discounts=source.gamma * take(self.continues, drawn),
            weights=jnp.asarray(1 / len(words)),
            successors=size + drawn,
            starts=2 * size + self.starts.draw(start_words),
            start_weights=jnp.asarray(source.scale / len(start_words)),
        )
