"""Sums, extremes and matrix products, with enough partial results to keep the processor busy.

The order of the terms depends only on one run's shapes, so a run has the same rounding whether it
goes alone or in a lane.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxoffpac.backend.native.arithmetic import compute, multiply_add
from jaxoffpac.backend.native.code import Code, Vector, filled
from jaxoffpac.backend.native.tensors import (
    VECTOR,
    Buffer,
    Index,
    Shape,
    Tensor,
    count,
    flat,
    pick,
    pieces,
    tile_of,
    tiles,
    turns,
)

REDUCTIONS = {f"reduce_{x}": x for x in ("max", "min", "and", "or")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
# Partial results that fit in registers, and results that are worked out together to share loads.
REGISTERS, TOGETHER = 16, 8
# An addition takes this many cycles, in each of which another can start.
CHAINS = 4
# Shorter vectors fill no register, and LLVM takes slow detours for them.
SHORTEST = 4


def reduce(code: Code, name: str, terms: Tensor, axes: int, into: Buffer, adjacent: bool) -> None:
    """Combine `terms` along their first `axes` axes with the operation `name`.

    `adjacent` says that the terms along the last of those axes lie side by side in memory.
    """
    over, shape = terms.shape[:axes], terms.shape[axes:]
    results, across = math.prod(shape[:-1]), adjacent and over[-1] >= VECTOR
    # Each result keeps a vector of partial ones if its terms are adjacent, or the results are few.
    depth = VECTOR if across or results < VECTOR else 1
    chains = CHAINS if depth == 1 and results < CHAINS * VECTOR < CHAINS * math.prod(over) else 1
    packed = math.prod(shape) < VECTOR or (across and shape[-1] == 1)
    together = min(REGISTERS // min(depth * chains, math.prod(over)), TOGETHER)
    tile, unrolled = tile_of(shape, VECTOR * together), 4 if chains == 1 else 2 * chains
    blocked = terms.factors and depth == chains == shape[-1] == 1 and shape[-2] >= VECTOR
    if blocked:
        tile = _register_tile(code, shape)
    if (blocked and math.prod(tile[:-2]) > 1) or (packed and results >= SHORTEST):
        unrolled = 1
    for turn in tiles(code, shape, tile):
        rows = pieces(turn, len(set(turn[-2].offsets))) if blocked else [turn]
        parts = [part for row in rows for part in pieces(row, 1 if packed else VECTOR)]
        partials = Partials(code, name, terms)
        for some in turns(code, over, depth * unrolled):
            for number, piece in enumerate(pieces(some, depth)):
                for place, which in enumerate([piece] if packed else pieces(piece, 1)):
                    for part, index in enumerate(parts):
                        key = part, count(piece), number % chains if depth == 1 else place
                        partials.add(key, _pairs(which, index))
        if packed:
            into.store(code, flat(code, turn, shape), partials.packed_totals())
        for part, index in enumerate([] if packed else parts):
            into.store(code, flat(code, index, shape), partials.total(part))


def _register_tile(code: Code, shape: Shape) -> Shape:
    """A block of a product's results that stays in registers, and uses each load several times."""
    vectors, widest = (REGISTERS, 4) if code.avx512 else (REGISTERS // 4, 1)
    width = min(shape[-2], widest * VECTOR)
    rows = min(vectors // math.ceil(width / VECTOR), TOGETHER)
    return *tile_of(shape[:-2], rows), width, 1


class Partials:
    """Running results, which start where this is made and live through the loops after it.

    Each has a key: the part of the results, the length of the terms' piece, and a place in it.
    """

    def __init__(self, code: Code, name: str, terms: Tensor) -> None:
        self.code, self.name, self.terms, self.start = code, name, terms, len(code.lines)
        self.combine = functools.partial(compute, code, name, terms.dtype)
        self.variables: dict[tuple[int, int, int], Vector] = {}

    def add(self, key: tuple[int, int, int], index: Index) -> None:
        code, terms, fresh = self.code, self.terms, key not in self.variables
        if fresh:
            like = Vector("", terms.dtype, count(index))
            self.variables[key] = like._replace(name=code.variable(like.type))
            neutral = filled(_neutral(self.name, terms.dtype), like)
            code.lines.insert(self.start, f"store {neutral}, ptr {self.variables[key].name}")
        if fresh and not any(line.endswith(":") for line in code.lines[self.start :]):
            total = terms.at(code, index)
        elif self.name == "add" and terms.factors:
            factors = (factor.at(code, index) for factor in terms.factors)
            total = multiply_add(code, *factors, self._read(key))
        else:
            total = self.combine(self._read(key), terms.at(code, index))
        code.lines.append(f"store {total}, ptr {self.variables[key].name}")

    def total(self, part: int) -> Vector:
        rows = ([key for key in self.variables if key[:2] == (part, n)] for n in self._lengths())
        return _folded(self.combine, [_folded(self.combine, [*map(self._read, x)]) for x in rows])

    def packed_totals(self) -> Vector:
        """Every part's `total`, if each has its partial results in one vector."""
        totals = []
        for length in self._lengths():
            rows = self.code.join([self._read(key) for key in self.variables if key[1] == length])
            totals.append(_across(self.code, self.combine, rows, length))
        return _folded(self.combine, totals)

    def _lengths(self) -> list[int]:
        return list(dict.fromkeys(key[1] for key in self.variables))

    def _read(self, key: tuple[int, int, int]) -> Vector:
        variable = self.variables[key]
        return variable._replace(name=self.code.emit(f"load {variable.type}, ptr {variable.name}"))


def _neutral(name: str, dtype: np.dtype) -> float:
    if name == "mul":
        return 1
    if name in ("add", "or", "and") or dtype.kind == "b":
        return -1 if name in ("and", "min") else 0
    whole = dtype.kind != "f"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
    return low if name == "max" else high


def _pairs(terms: Index, results: Index) -> Index:
    result, term = np.indices((count(results), count(terms))).reshape(2, -1)
    return *pick(terms, term), *pick(results, result)


def _folded(combine: Callable[..., Vector], vectors: list[Vector]) -> Vector:
    """The total, by combining the first half with the second until one is left."""
    if not (half := len(vectors) // 2):
        return vectors[0]
    total = _folded(combine, list(map(combine, vectors[:half], vectors[half:])))
    return combine(total, vectors[-1]) if len(vectors) % 2 else total


def _across(code: Code, combine: Callable[..., Vector], rows: Vector, length: int) -> Vector:
    """`_folded` for each row of `length` elements."""
    if length == 1:
        return rows
    if rows.length == length == SHORTEST:
        for partner in 2, 1:
            rows = combine(rows, code.shuffle(rows, np.arange(SHORTEST) ^ partner))
        return code.shuffle(rows, np.zeros(1, int))
    places, half = np.arange(rows.length).reshape(-1, length), length // 2
    halves = (code.shuffle(rows, places[:, at : at + half].ravel()) for at in (0, half))
    total = _across(code, combine, combine(*halves), half)
    return combine(total, code.shuffle(rows, places[:, -1])) if length % 2 else total
