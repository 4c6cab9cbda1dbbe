"""The randomness of a run, indexed by seed and absolute step.

Nothing random is carried from one step to the next, so a run is the same however it is cut into
chunks, grouped with others or resumed.
"""

from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# Keeps these streams apart from that of `jax.random.key(seed)`, which initialises the run.
STREAM = np.uint32(0x6F666670)

T = TypeVar("T")


class Noise(NamedTuple):
    """All that one step needs from outside its state."""

    words: Array
    """Uniform random `uint32`s; the algorithm's `noise_size` says how many."""
    step: Array
    """The number of steps before this one, as a float."""


class Clock(NamedTuple):
    """A step count in two 32-bit words, so that it is exact up to 2^64 without 64-bit types."""

    high: ArrayLike
    low: ArrayLike

    @classmethod
    def at(cls, step: int) -> "Clock":
        return cls(*map(np.uint32, divmod(step, 2**32)))

    def plus(self, steps: ArrayLike) -> "Clock":
        low = self.low + jnp.asarray(steps, jnp.uint32)
        return Clock(self.high + (low < self.low).astype(jnp.uint32), low)


def draw_noise(seed: ArrayLike, steps: int, size: int, start: int = 0) -> Noise:
    """The noise of `steps` consecutive steps of one seed, stacked for `lax.scan`."""
    return noise_at(Clock.at(start).plus(jnp.arange(steps)), seed, size)


def noise_at(steps: Clock, seed: ArrayLike, size: int) -> Noise:
    """The noise of any steps and seeds, with words of shape (*steps, size, *seeds)."""
    (high, low), seed = map(jnp.asarray, steps), jnp.asarray(seed, jnp.uint32)
    shape = (*low.shape, size, *seed.shape)
    upper, lower = (jax.lax.broadcast_in_dim(x, shape, range(low.ndim)) for x in (high, low))
    key = jnp.broadcast_to(seed, shape), upper ^ STREAM
    left, right = threefry(key, (lower, jax.lax.broadcasted_iota(jnp.uint32, shape, low.ndim)))
    return Noise(left ^ right, high.astype(float) * 2.0**32 + low.astype(float))


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Threefry-2x32, the hash behind `jax.random`, unrolled so that it fuses into one kernel.

    Its words are arrays of `uint32`, or anything else with their operators.
    """
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    left, right = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left += right
            right = ((right << turn) | (right >> (32 - turn))) ^ left
        left += schedule[group % 3]
        right += schedule[(group + 1) % 3] + group
    return left, right


def uniform(words: Array) -> Array:
    """Floats in [0, 1)."""
    return (words >> 8).astype(jnp.int32).astype(float) * 2.0**-24


def is_key(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(leaf: T) -> T | jax.Array:
    """`leaf`, or its data if it is a random key, which NumPy cannot hold."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def as_key(words: Array) -> Array:
    """A `jax.random` key from two words."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")
