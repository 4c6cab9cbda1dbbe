"""Drawing from discrete distributions with one random word each."""

import itertools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxoffpac.backend.noise import uniform

WORD = 2**32
MAX_UNROLLED_CHOICES = 8
# The rounds of `shuffled`, each of which takes two words.
SHUFFLE_ROUNDS = 24


def take(table: ArrayLike, index: ArrayLike) -> Array:
    """`table[index]` for indices known to be in range, without the code that checks them."""
    # Only one of an unsigned index's bounds needs a guard.
    rows = jnp.asarray(table).at[jnp.asarray(index).astype(np.uint32)]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(table: Array, index: ArrayLike, values: ArrayLike) -> Array:
    """The transpose of `take`."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def put_at(table: Array, index: Array, values: Array) -> Array:
    """`table` with other rows at `index`. An index beyond its end writes nothing."""
    return table.at[index].set(values, mode="drop", wrap_negative_indices=False)


def choose(weights: Array, words: Array) -> Array:
    """An index along the last axis of `weights`, by inverse CDF. Weight 0 is never chosen."""
    if weights.shape[-1] <= MAX_UNROLLED_CHOICES:
        # Unrolled, a short cumulative sum fuses with the rest of the draw.
        totals = list(itertools.accumulate(jnp.unstack(weights, axis=-1)))
        level = uniform(words) * totals[-1]
        passed = ((total <= level).astype(jnp.int32) for total in totals[:-1])
        return sum(passed, jnp.zeros(level.shape, jnp.int32))
    totals = jnp.cumsum(weights, -1)
    level = uniform(words) * totals[..., -1]
    above = jnp.broadcast_to(totals, (*level.shape, weights.shape[-1])) > level[..., None]
    return jnp.argmax(above & jnp.broadcast_to(weights > 0, above.shape), -1).astype(jnp.int32)


def shuffled(size: int, words: Array) -> Array:
    """A random permutation of `size` places, from (`SHUFFLE_ROUNDS`, 2) words and without sorting.

    It is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs the places
    by reflection about a random point, and swaps each pair or not by a hash of its larger place.
    """

    def swap_or_not(places: Array, words: Array) -> tuple[Array, None]:
        partners = words[0] % size + size - places
        partners = jnp.where(partners >= size, partners - size, partners)
        hashed = (jnp.maximum(places, partners) ^ words[1]) * np.uint32(0x9E3779B1)
        hashed = (hashed ^ (hashed >> 15)) * np.uint32(0x85EBCA6B)
        return jnp.where(hashed >> 31, partners, places), None

    return jax.lax.scan(swap_or_not, jnp.arange(size, dtype=jnp.uint32), words)[0]


class AliasTable(struct.PyTreeNode):
    """Walker's alias method for one or more fixed distributions, exact to 2^-32.

    A word's top bits pick a slot, and the slot's threshold picks one of its two outcomes.
    """

    thresholds: np.ndarray
    """(rows, slots), with a power of two as the number of slots."""
    outcomes: np.ndarray
    """(rows, slots, 2)."""

    @classmethod
    def build(cls, weights: np.ndarray, rows: np.ndarray | None = None) -> Self:
        """A table over the indices of `weights`; sorted `rows` splits them into distributions."""
        rows = np.zeros(len(weights), int) if rows is None else rows
        counts = np.bincount(rows)
        firsts = np.cumsum(counts) - counts
        slots = 1 << max(int(counts.max() - 1).bit_length(), 1)
        padded = np.zeros((len(counts), slots))
        padded[rows, np.arange(len(rows)) - firsts[rows]] = weights
        totals = np.cumsum(padded, axis=1, out=padded)
        masses = np.diff(np.rint(totals / totals[:, -1:] * WORD).astype(np.int64), prepend=0)
        kept, aliases = _level(masses.ravel(), WORD // slots)
        columns = np.stack([np.arange(masses.size, dtype=np.int32), aliases], -1) % slots
        return cls(
            (np.arange(slots) * (WORD // slots) + kept.reshape(-1, slots)).astype(np.uint32),
            firsts.astype(np.int32)[:, None, None] + columns.reshape(-1, slots, 2),
        )

    def refined(self, slots: int) -> Self:
        """A table with at least `slots` slots, which draws the same outcome from every word."""
        parts = max(slots // self.thresholds.shape[1], 1)
        return jax.tree.map(lambda array: np.repeat(array, parts, 1), self) if parts > 1 else self

    def draw(self, words: Array, row: ArrayLike = 0) -> Array:
        slots = self.thresholds.shape[1]
        slot = row * slots + (words >> (33 - slots.bit_length())).astype(jnp.int32)
        return take(
            self.outcomes.ravel(), 2 * slot + (words >= take(self.thresholds.ravel(), slot))
        )


def _level(masses: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """How much of its own mass each slot keeps, and which slot's mass fills the rest.

    Heavy slots fill the light ones in order, and one that gives too much is filled by the next.
    Integer masses balance exactly within each row, so nothing spills from one row into another.
    """
    kept, aliases = np.zeros_like(masses), np.arange(len(masses), dtype=np.int32)
    light, heavy = np.flatnonzero(masses < capacity), np.flatnonzero(masses > capacity)
    needed = np.cumsum(np.r_[0, capacity - masses[light]])
    spare = np.cumsum(masses[heavy] - capacity)
    kept[light], aliases[light] = masses[light], heavy[np.searchsorted(spare, needed[:-1], "right")]
    overdraft = needed[np.searchsorted(needed, spare)] - spare
    short = np.flatnonzero(overdraft)
    kept[heavy[short]], aliases[heavy[short]] = capacity - overdraft[short], heavy[short + 1]
    return kept, aliases
