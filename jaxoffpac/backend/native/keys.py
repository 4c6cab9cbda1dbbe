"""`jax.random`'s default keys, each held as 64 bits with its first word lowest.

Splitting a key and drawing bits from it both fold a counter into it, so only that has instructions.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxoffpac.backend.native.code import INDEX, Code, Vector, filled
from jaxoffpac.backend.native.programs import KEY
from jaxoffpac.backend.native.tensors import Index, Places, Shape, Tensor
from jaxoffpac.backend.noise import threefry


def split(keys: Array, shape: Shape) -> Array:
    counters = jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    fold_in, whole = jax.random.fold_in, (*keys.shape, *shape)
    for _ in whole:
        fold_in = jax.vmap(fold_in)
    spread = jax.lax.broadcast_in_dim(keys, whole, range(keys.ndim))
    return fold_in(spread, jnp.broadcast_to(counters, whole))


def bits(keys: Array, shape: Shape, dtype: np.dtype) -> Array:
    first, second = jnp.unstack(jax.random.key_data(split(keys, shape)), axis=-1)
    if dtype.itemsize == 8:
        return first.astype(dtype) << 32 | second.astype(dtype)
    return (first ^ second).astype(dtype)


def fold_in(code: Code, keys: Vector, counters: Vector) -> Vector:
    """A call of the hash, which is written out once for each length of vector."""

    def hashed(code: Code, keys: Vector, counters: Vector) -> Vector:
        halves = keys, code.binary("lshr", keys, filled(32, keys))
        words = *(code.cast("trunc", half, INDEX) for half in halves), filled(0, counters), counters
        first, second, zero, counter = (Words(code, each) for each in words)
        left, right = threefry((first, second), (zero, counter))
        return _packed(code, left.vector, right.vector)

    return code.subroutine("fold_in", hashed, keys, counters._replace(dtype=INDEX))


def wrapped(words: Tensor) -> Tensor:
    def recipe(code: Code, index: Index) -> Vector:
        places = (Places(np.full_like(index[-1].offsets, at)) for at in (0, 1))
        return _packed(code, *(words.at(code, (*index[:-1], at, index[-1])) for at in places))

    return Tensor.of([words], (*words.shape[:-2], words.shape[-1]), KEY, recipe)


def unwrapped(keys: Tensor) -> Tensor:
    def recipe(code: Code, index: Index) -> Vector:
        shifts = code.cast("zext", index[-2].times(code, 32).vector(code), KEY)
        shifted = code.binary("lshr", keys.at(code, (*index[:-2], index[-1])), shifts)
        return code.cast("trunc", shifted, INDEX)

    return Tensor.of([keys], (*keys.shape[:-1], 2, keys.shape[-1]), INDEX, recipe)


@dataclass(frozen=True)
class Words:
    """A vector of 32-bit words whose operators emit instructions."""

    code: Code
    vector: Vector

    def _apply(self, instruction: str, other: "Words | int") -> "Words":
        right = other.vector if isinstance(other, Words) else filled(other, self.vector)
        return Words(self.code, self.code.binary(instruction, self.vector, right))

    def __add__(self, other: "Words | int") -> "Words":
        return self._apply("add", other)

    def __xor__(self, other: "Words | int") -> "Words":
        return self._apply("xor", other)

    def __or__(self, other: "Words") -> "Words":
        return self._apply("or", other)

    def __lshift__(self, other: int) -> "Words":
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> "Words":
        return self._apply("lshr", other)


def _packed(code: Code, first: Vector, second: Vector) -> Vector:
    low, high = (code.cast("zext", words, KEY) for words in (first, second))
    return code.binary("or", low, code.binary("shl", high, filled(32, high)))
