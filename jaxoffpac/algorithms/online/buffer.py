"""The latest transitions and start states of one run, in one or more environments."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxoffpac.backend.sampling import take
from jaxoffpac.errors import InputError
from jaxoffpac.problems.environments.world import Position, View
from jaxoffpac.problems.simulator import Move

MAX_STARTS = 1_024
BUFFER_SIZE = 50_000
# A default buffer of large observations holds fewer of them, and at most this many numbers.
BUFFER_NUMBERS = 2**27


def buffer_size_for(asked: int | None, num_envs: int, inputs: int, n_step: int = 1) -> int:
    """The size that was `asked` for, or the default for observations of `inputs` numbers."""
    default = max(min(BUFFER_SIZE, BUFFER_NUMBERS // inputs), 2 * num_envs * n_step)
    if (size := asked or default) < num_envs:
        raise InputError(f"buffer_size is {size}, less than one round of {num_envs} environments.")
    return size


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


class Window(NamedTuple):
    """For each of N transitions, it and those that followed it in its episode: (N, n)."""

    slots: Array
    inside: Array
    """False from where the episode has ended, or the next transition has yet to happen."""

    @property
    def last(self) -> Array:
        """(N,): the slot of each window's last transition."""
        return jnp.take_along_axis(self.slots, self.inside.sum(1, keepdims=True) - 1, 1)[:, 0]


class Buffer(struct.PyTreeNode):
    """Each round fills `width` slots, so an environment's next transition is that many further."""

    views: View
    """Each s, then each s', then each s0, then a row that is never read."""
    actions: Array
    rewards: Array
    continues: Array
    """False where a transition terminated."""
    transitions: Ring
    starts: Ring
    ends: Array
    """True where a transition terminated or was truncated."""
    width: int = struct.field(pytree_node=False)

    @classmethod
    def begin(cls, size: int, first: View, action: Array) -> Self:
        """Room for `size` transitions with actions like this, from environments in these states."""
        width, starts = len(first.leaves[0]), Ring.empty(min(size, MAX_STARTS))
        rows, kept = 2 * size + starts.size + 1, min(width, starts.size)

        def column(leaf: Array) -> Array:
            empty = jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype)
            return empty.at[2 * size : 2 * size + kept].set(leaf[:kept])

        actions, flags = jnp.zeros((size, *action.shape), action.dtype), jnp.zeros(size, bool)
        rings = Ring.empty(size), starts.advanced(kept)
        return cls(
            jax.tree.map(column, first), actions, jnp.zeros(size), flags, *rings, flags, width
        )

    @property
    def next_slots(self) -> Array:
        return (self.transitions.next + jnp.arange(self.width)) % self.transitions.size

    def add(self, here: View, actions: Array, moves: Move[Position]) -> Self:
        """With one more transition from each environment, and a start state for each that ended."""
        slots, size, ended = self.next_slots, self.transitions.size, moves.ended > 0
        places = (self.starts.next + jnp.cumsum(ended) - 1) % self.starts.size
        starts = 2 * size + jnp.where(ended, places, self.starts.size)
        rows = jnp.concatenate([slots, size + slots, starts])

        def written(column: Array, *parts: Array) -> Array:
            return column.at[rows].set(jnp.concatenate(parts))

        return self.replace(
            views=jax.tree.map(
                written, self.views, here, moves.successor.view, moves.position.view
            ),
            actions=self.actions.at[slots].set(actions),
            rewards=self.rewards.at[slots].set(moves.reward),
            continues=self.continues.at[slots].set(~moves.terminated),
            transitions=self.transitions.advanced(self.width),
            starts=self.starts.advanced(ended.sum()),
            ends=self.ends.at[slots].set(ended),
        )

    def before(self, slots: Array) -> View:
        return self._rows(slots)

    def after(self, slots: Array) -> View:
        return self._rows(self.transitions.size + slots)

    def draw_starts(self, words: Array) -> View:
        return self._rows(2 * self.transitions.size + self.starts.draw(words))

    def window(self, slots: Array, length: int) -> Window:
        ring, offsets = self.transitions, self.width * jnp.arange(length)
        newer = (ring.next - 1 - slots) % ring.size
        following = (slots[:, None] + offsets) % ring.size
        ends = take(self.ends, following)
        return Window(following, (offsets <= newer[:, None]) & (jnp.cumsum(ends, 1) == ends))

    def _rows(self, rows: Array) -> View:
        return jax.tree.map(lambda column: take(column, rows), self.views)
