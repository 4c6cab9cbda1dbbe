"""Laying out each matrix product so that whole vectors lie side by side in memory.

A product runs in vectors along one axis. That is either an axis of the result, or one that is
summed, whose vectors must then be added up within themselves. Operands that do not have it last
are transposed first, and so is the result afterwards.
"""

import functools
import math
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxoffpac.backend.native.programs import Operation, Program, Value
from jaxoffpac.backend.native.tensors import VECTOR

# Roughly the cycles to multiply and add a vector, to add one up, and to transpose one number.
MULTIPLYING, ADDING_UP, TRANSPOSING = 0.5, 2.0, 0.2

Labels = tuple[int, ...]


class Product(NamedTuple):
    """As in `einsum`: axes with one label run together, and are summed unless in the `result`."""

    left: Labels
    right: Labels
    result: Labels

    @classmethod
    def of(cls, dot: Operation) -> "Product":
        (summed, batched), ranks = dot.params["dimension_numbers"], [x.ndim for x in dot.inputs]
        shared = dict(zip((*summed[1], *batched[1]), (*summed[0], *batched[0]), strict=True))
        left = tuple(range(ranks[0]))
        right = tuple(shared.get(axis, ranks[0] + axis) for axis in range(ranks[1]))
        free = (label for label in (*left, *right) if label not in shared.values())
        return cls(left, right, (*batched[0], *free))

    def cost(self, label: int, sizes: dict[int, int], moving: list[bool]) -> float:
        """The cycles with vectors along `label`. `moving` says whose transposition counts."""
        vectors = math.prod(sizes.values()) / sizes[label] * math.ceil(sizes[label] / VECTOR)
        counts = [math.prod(sizes[each] for each in labels) for labels in self]
        cycles = MULTIPLYING * vectors + ADDING_UP * counts[2] * (label not in self.result)
        for labels, count, paid in zip(self, counts, moving, strict=True):
            last = [each for each in labels if sizes[each] > 1][-1:]
            cycles += TRANSPOSING * count * (paid and label in labels and [label] != last)
        return cycles

    def along(self, label: int, dtype: jnp.dtype, *operands: Array) -> Array:
        """The product, with `label` last in each operand that has it, and in the second."""
        sides = sorted(zip(self[:2], operands, strict=True), key=lambda side: label in side[0])
        left, right = (sorted(labels, key=lambda each: each == label) for labels, _ in sides)
        x, y = (_ordered(x, old, new) for (old, x), new in zip(sides, (left, right), strict=True))
        shared = [each for each in left if each in right]
        batched = [each for each in shared if each in self.result]
        summed = [each for each in shared if each not in self.result]
        over, within = (
            ([left.index(each) for each in kind], [right.index(each) for each in kind])
            for kind in (summed, batched)
        )
        found = lax.dot_general(x, y, (over, within), "highest", dtype)
        free = [each for each in (*left, *right) if each not in shared]
        return _ordered(found, (*batched, *free), self.result)

    def outer(self, dtype: jnp.dtype, *operands: Array) -> Array:
        """The product if nothing is summed, which can then fuse with what reads it."""

        def spread(x: Array, labels: Labels) -> Array:
            x = _ordered(x.astype(dtype), labels, sorted(labels, key=self.result.index))
            return lax.expand_dims(
                x, [at for at, each in enumerate(self.result) if each not in labels]
            )

        return jnp.multiply(*map(spread, operands, self[:2]))


def laid_out(program: Program, varying: Container[Value]) -> Program:
    """`program` with its products in their cheapest forms. Only the `varying` cost to transpose."""
    readers = Counter(x for each in program.operations for x in each.inputs)
    readers.update(program.outputs)
    dots = {each.outputs[0]: each for each in program.operations if each.name == "dot_general"}

    def labelled(operation: Operation) -> Operation:
        """A gradient's product is followed by a transposition, which is taken as part of it."""
        source = operation.inputs[0] if operation.name == "transpose" else operation.outputs[0]
        if source not in dots or (operation.name == "transpose" and readers[source] > 1):
            return operation
        product = Product.of(dot := dots[source])
        order = operation.params.get("permutation", range(source.ndim))
        product = product._replace(result=tuple(product.result[axis] for axis in order))
        moving = [*(x in varying for x in dot.inputs), True]
        return dot._replace(
            params={"product": product, "moving": moving}, outputs=operation.outputs
        )

    marked = program._replace(operations=list(map(labelled, program.operations)))
    return marked.giving(program.outputs).rewritten(_cheapest)


def _cheapest(operation: Operation) -> functools.partial | None:
    if (product := operation.params.get("product")) is None:
        return None
    shapes, dtype = (x.shape for x in operation.inputs), operation.outputs[0].dtype
    sizes = dict(zip(product.left + product.right, sum(shapes, ()), strict=True))
    if len(sizes) == len(product.result):
        return functools.partial(product.outer, dtype)
    batched = set(product.left) & set(product.right) & set(product.result)
    cost = functools.partial(product.cost, sizes=sizes, moving=operation.params["moving"])
    return functools.partial(product.along, min(sorted(sizes.keys() - batched), key=cost), dtype)


def _ordered(x: Array, labels: Labels, wanted: list[int] | Labels) -> Array:
    return lax.transpose(x, [labels.index(each) for each in wanted])
