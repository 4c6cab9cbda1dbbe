"""Lazy arrays, and the loops that walk over them a vector at a time.

An array's *recipe* emits the code for its elements at an index. A *turn* is a loop's iteration.
Every shape ends in an axis of lanes, with one run in each. It has length 1 where runs share.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from jaxoffpac.backend.native.code import BOOL, BYTE, INDEX, Code, Vector, constant, element

# Numbers in a vector. LLVM splits it on a processor whose registers are shorter.
VECTOR = 16
# Numbers that one turn of a loop writes.
TURN = 4 * VECTOR
# Up to this many loads are quicker than a gather.
FEW_LOADS = 8

Shape = tuple[int, ...]


class Places(NamedTuple):
    """Where a vector's elements lie along an axis: at fixed `offsets` from a running `base`."""

    offsets: np.ndarray
    base: str = "0"
    most: int = 0
    """The largest that `base` becomes."""

    def pick(self, elements: slice | np.ndarray) -> Self:
        return self._replace(offsets=self.offsets[elements])

    def times(self, code: Code, factor: int) -> "Places":
        still = self.base == "0" or factor == 1
        base = self.base if still else code.pure(f"mul nuw nsw i64 {self.base}, {factor}")
        return Places(self.offsets * factor, base, self.most * factor)

    def plus(self, code: Code, other: "Places") -> "Places":
        base = other.base if self.base == "0" else self.base
        if "0" not in (self.base, other.base):
            base = code.pure(f"add nuw nsw i64 {self.base}, {other.base}")
        return Places(self.offsets + other.offsets, base, self.most + other.most)

    def origin(self) -> "Places":
        return Places(0 * self.offsets)

    def vector(self, code: Code) -> Vector:
        base = code.emit(f"trunc i64 {self.base} to i32")
        first = Vector(code.emit(f"bitcast i32 {base} to <1 x i32>"), INDEX, 1)
        offsets = constant(self.offsets, INDEX)
        return code.binary("add", code.spread(first, offsets.length), offsets)


Index = tuple[Places, ...]


def pick(index: Index, elements: slice | np.ndarray) -> Index:
    return tuple(places.pick(elements) for places in index)


def count(index: Index) -> int:
    return len(index[-1].offsets) if index else 1


def pieces(index: Index, length: int = VECTOR) -> list[Index]:
    return [pick(index, slice(at, at + length)) for at in range(0, count(index), length)]


def turns(code: Code, shape: Shape, size: int = TURN) -> Iterator[Index]:
    """Indices of up to `size` neighbouring elements that cover `shape`."""
    return tiles(code, shape, tile_of(shape, size))


def tile_of(shape: Shape, size: int) -> Shape:
    """The last axes of `shape` whole, and as much of the one before as `size` elements allow."""
    return tuple(
        min(max(size // math.prod(shape[axis + 1 :]), 1), length)
        for axis, length in enumerate(shape)
    )


def tiles(code: Code, shape: Shape, tile: Shape) -> Iterator[Index]:
    """Indices of the shape `tile`, or less, that cover `shape`. Each comes inside its loops."""
    if tile == shape:
        yield tuple(Places(axis.ravel()) for axis in np.indices(shape))
        return
    rows, whole = tile[0], shape[0] // tile[0] * tile[0]

    def within(first: Places) -> Iterator[Index]:
        for rest in tiles(code, shape[1:], tile[1:]):
            outer, inner = np.indices((len(first.offsets), count(rest))).reshape(2, -1)
            yield first.pick(outer), *pick(rest, inner)

    if whole == rows:
        yield from within(Places(np.arange(rows)))
    else:
        with code.loop(whole, rows) as counter:
            yield from within(Places(np.arange(rows), counter, whole - rows))
    if whole < shape[0]:
        yield from within(Places(np.arange(whole, shape[0])))


def flat(code: Code, index: Index, shape: Shape) -> Places:
    """The places of `index` in an array that is laid out by rows."""
    total = index[-1].origin()
    for axis, places in enumerate(index):
        if shape[axis] > 1:
            total = total.plus(code, places.times(code, math.prod(shape[axis + 1 :])))
    return total


class Buffer(NamedTuple):
    pointer: str
    dtype: np.dtype
    size: int

    @property
    def kept_as(self) -> np.dtype:
        return BYTE if self.dtype == BOOL else self.dtype

    def address(self, code: Code, base: str, offset: int = 0) -> str:
        place = offset if base == "0" else base
        if base != "0" and offset:
            place = code.emit(f"add nuw nsw i64 {base}, {offset}")
        kind = element(self.kept_as)
        return code.emit(f"getelementptr inbounds {kind}, ptr {self.pointer}, i64 {place}")

    def load(self, code: Code, places: Places) -> Vector:
        """Neighbours are loaded together, and then put in order."""
        offsets, low, high = places.offsets, places.offsets.min(), places.offsets.max() + 1
        if high - low > TURN:
            wanted, order = np.unique(offsets, return_inverse=True)
            if len(runs := _runs(wanted)) > min(FEW_LOADS, len(offsets) // 2):
                return self.gather(code, places.vector(code))
            loaded = [self._load_run(code, places.base, int(wanted[x[0]]), len(x)) for x in runs]
            return self._loaded(code, code.shuffle(code.join(loaded), order))
        if 1 < high - low != len(offsets):
            # Whole vectors, which other patterns over the same numbers can share.
            low, high = low - low % VECTOR, min(high + -high % VECTOR, self.size - places.most)
        window = self._load_run(code, places.base, low, high - low)
        return self._loaded(code, code.shuffle(window, offsets - low))

    def gather(self, code: Code, places: Vector) -> Vector:
        like, length = Vector("poison", self.kept_as, places.length), places.length
        addresses = code.emit(f"getelementptr {element(like.dtype)}, ptr {self.pointer}, {places}")
        every = constant(np.ones(length), BOOL)
        arguments = f"<{length} x ptr> {addresses}", f"i32 {self.dtype.itemsize}", every, like
        name = f"masked.gather.{like.suffix}.v{length}p0"
        return self._loaded(code, code.call(name, like, *arguments))

    def store(self, code: Code, places: Places, vector: Vector) -> None:
        vector = code.cast("zext", vector, BYTE) if self.dtype == BOOL else vector
        for together in _runs(places.offsets):
            address = self.address(code, places.base, int(places.offsets[together[0]]))
            part = code.shuffle(vector, together)
            code.act(f"store {part}, ptr {address}, align {self.dtype.itemsize}")

    def _load_run(self, code: Code, base: str, offset: int, length: int) -> Vector:
        like, address = Vector("", self.kept_as, length), self.address(code, base, offset)
        name = code.emit(f"load {like.type}, ptr {address}, align {self.dtype.itemsize}")
        return like._replace(name=name)

    def _loaded(self, code: Code, vector: Vector) -> Vector:
        return code.cast("trunc", vector, BOOL) if self.dtype == BOOL else vector


def _runs(offsets: np.ndarray) -> list[np.ndarray]:
    """The elements, split wherever their offsets do not follow one another."""
    gaps = np.flatnonzero(offsets[1:] - offsets[:-1] != 1) + 1
    return np.split(np.arange(len(offsets)), gaps) if len(gaps) else [np.arange(len(offsets))]


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype
    recipe: Callable[[Code, Index], Vector]
    reads: frozenset[Buffer] = frozenset()
    skewed: frozenset[Buffer] = frozenset()
    """Those of `reads` in which an element may depend on another place than its own."""
    buffer: Buffer | None = None
    """Where all of it lies, by rows, if it is in memory."""
    factors: tuple["Tensor", ...] = ()
    """What it is the product of, if it is one of floats."""

    @classmethod
    def stored(cls, buffer: Buffer, shape: Shape) -> Self:
        def load(code: Code, index: Index) -> Vector:
            return buffer.load(code, flat(code, index, shape))

        return cls(shape, buffer.dtype, load, frozenset([buffer]), buffer=buffer)

    @classmethod
    def of(
        cls,
        sources: Iterable[Self],
        shape: Shape,
        dtype: np.dtype,
        recipe: Callable[[Code, Index], Vector],
        aligned: bool = False,
    ) -> Self:
        """A function of `sources`. If `aligned`, those of its shape are read at its own index."""
        reads = skewed = frozenset[Buffer]()
        for source in sources:
            reads |= source.reads
            skewed |= source.skewed if aligned and source.shape == shape else source.reads
        return cls(shape, dtype, recipe, reads, skewed)

    @property
    def place(self) -> Buffer:
        assert self.buffer is not None, "It has not been stored."
        return self.buffer

    def at(self, code: Code, index: Index) -> Vector:
        """Its elements at `index`. Axes that it lacks in front, or has one of, are broadcast."""
        own = zip(index[len(index) - len(self.shape) :], self.shape, strict=True)
        index = tuple(places if length > 1 else places.origin() for places, length in own)
        key = self, *((places.base, places.offsets.tobytes()) for places in index)
        if key not in code.known:
            code.known[key] = self.recipe(code, index)
        return code.known[key]

    def view(self, shape: Sequence[int], source: Callable[[Code, Index], Index]) -> "Tensor":
        """The same numbers in another `shape`, whose indices `source` turns into these."""

        def recipe(code: Code, index: Index) -> Vector:
            return self.at(code, source(code, index))

        return Tensor.of([self], (*shape, self.shape[-1]), self.dtype, recipe)

    def along(self, shape: Sequence[int], axes: Sequence[int]) -> "Tensor":
        """The view in which its axes are the given `axes` of `shape`."""

        def recipe(code: Code, index: Index) -> Vector:
            return self.at(code, (*(index[axis] for axis in axes), index[-1]))

        view = Tensor.of([self], (*shape, self.shape[-1]), self.dtype, recipe)
        return replace(view, factors=tuple(factor.along(shape, axes) for factor in self.factors))

    def row(self, at: Places) -> "Tensor":
        """The view of one place along its first axis."""
        return self.view(
            self.shape[1:-1], lambda _, index: (at.pick(0 * index[-1].offsets), *index)
        )

    def write(
        self,
        code: Code,
        buffer: Buffer,
        shape: Shape,
        corner: Shape = (),
        row: Places | None = None,
    ) -> None:
        """Store it in an array of `shape`, or in one `row` of a stack of them, from `corner` on."""
        offset = sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(corner))
        first = row.times(code, math.prod(shape)) if row else Places(np.array([offset]))
        with code.outlined(math.prod(own := (*self.shape[:-1], shape[-1]))):
            for turn in turns(code, own):
                for index, vector in [(index, self.at(code, index)) for index in pieces(turn)]:
                    buffer.store(code, flat(code, index, shape).plus(code, first), vector)
