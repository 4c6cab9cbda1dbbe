"""Gathers, scatters and slices at computed places. None can reach outside its array."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple, Self

import numpy as np
from jax.lax import GatherScatterMode as Mode
from numpy.typing import ArrayLike

from jaxoffpac.backend.native.arithmetic import compute, convert
from jaxoffpac.backend.native.code import BOOL, INDEX, Code, Vector, filled
from jaxoffpac.backend.native.programs import Operation, Unsupported
from jaxoffpac.backend.native.tensors import (
    FEW_LOADS,
    VECTOR,
    Buffer,
    Index,
    Places,
    Shape,
    Tensor,
    flat,
    pieces,
    turns,
)

READS = "gather", "dynamic_slice"
WRITES = "scatter", "scatter-add", "dynamic_update_slice"
COLUMNS = 4
NOWHERE = np.iinfo(INDEX).max


class Window(NamedTuple):
    """How the elements that are read or written map to places in a table."""

    table: Shape
    starts: dict[int, Tensor]
    """For some of the table's axes, where each element's slice starts."""
    follows: dict[int, int]
    """For some of the table's axes, the elements' axis that runs along it."""
    shape: Shape
    """The elements'."""
    drops: bool
    """Whether a slice that does not fit is left out, or else moved until it does."""

    @classmethod
    def of(
        cls, operation: Operation, table: Shape, indices: Sequence[Tensor], shape: Shape
    ) -> Self:
        rank = len(table) - 1
        if operation.name.startswith("dynamic"):
            return cls(table, dict(enumerate(indices)), {i: i for i in range(rank)}, shape, False)
        sliced, collapsed, indexed, batched, batches = operation.params["dimension_numbers"]
        outer = [axis for axis in range(len(shape) - 1) if axis not in sliced]
        kept = (axis for axis in range(rank) if axis not in (*collapsed, *batched))
        follows = dict(zip(kept, sliced, strict=True))
        follows |= {axis: outer[other] for axis, other in zip(batched, batches, strict=True)}

        def component(number: int) -> Tensor:
            def recipe(code: Code, index: Index) -> Vector:
                which = Places(np.full_like(index[-1].offsets, number))
                return indices[0].at(code, (*(index[axis] for axis in outer), which, index[-1]))

            spread = [shape[axis] if axis in outer else 1 for axis in range(len(shape) - 1)]
            return Tensor.of(indices, (*spread, indices[0].shape[-1]), indices[0].dtype, recipe)

        mode = operation.params["mode"]
        if operation.name == "scatter" and operation.params["update_jaxpr"] is not None:
            raise Unsupported("a scatter that applies a function")
        starts = {axis: component(number) for number, axis in enumerate(indexed)}
        # `x[i]` and its gradient promise to be in bounds. Beyond them XLA clips reads only.
        drops = mode != Mode.CLIP if operation.name in WRITES else mode == Mode.FILL_OR_DROP
        return cls(table, starts, follows, shape, drops)

    @property
    def run(self) -> int:
        """How many elements in a row lie side by side in the table, and so move as one vector."""
        last, own = len(self.table) - 2, len(self.shape) - 2
        whole = self.shape[-1] == self.table[-1] == 1 and self.follows.get(last) == own
        whole = whole and all(x.shape[-2:-1] in ((), (1,)) for x in self.starts.values())
        return self.shape[own] if whole and self.shape[own] <= VECTOR else 1

    def read(self, code: Code, buffer: Buffer, index: Index) -> Vector:
        def uniform(index: Index) -> bool:
            return all(_uniform(start.shape, index) for start in self.starts.values())

        if not uniform(index) and (column := self._column(code, buffer, index)):
            return column
        parts = [index] if uniform(index) else pieces(index, self.run)
        if len(parts) > FEW_LOADS or not all(map(uniform, parts)):
            return buffer.gather(code, self._places(code, index))
        most = sum(self._room(axis) * self._stride(axis) for axis in self.starts)
        loaded = []
        for part in parts:
            within, first = self._within(code, part), self._start(code, pieces(part, 1)[0])
            start = Places(0 * within.offsets, _scalar(code, first), most)
            loaded.append(buffer.load(code, within.plus(code, start)))
        return code.join(loaded)

    def kept(self, code: Code, index: Index, found: Vector, otherwise: ArrayLike) -> Vector:
        """`found`, but `otherwise` where a slice is left out."""
        for axis, start in self.starts.items() if self.drops else ():
            first = start.at(code, index)
            fits = compute(code, "eq", BOOL, first, self._clipped(code, axis, first))
            found = code.select(fits, found, filled(otherwise, found))
        return found

    def firsts(self) -> Tensor:
        """The place of each `run` of elements."""

        def recipe(code: Code, index: Index) -> Vector:
            return self.kept(code, index, self._places(code, index), NOWHERE)

        return Tensor((*self.shape[:-2], 1, 1) if self.run > 1 else self.shape, INDEX, recipe)

    def write(self, code: Code, buffer: Buffer, firsts: Tensor, amounts: Tensor, add: bool) -> None:
        """One `run` after another, since places may repeat."""
        for turn in turns(code, self.shape, FEW_LOADS * self.run):
            for index in pieces(turn, self.run):
                first = _scalar(code, firsts.at(code, pieces(index, 1)[0]))
                there = Places(np.arange(self.run), first, buffer.size - self.run)
                amount = amounts.at(code, index)
                fits = code.emit(f"icmp ne i64 {first}, {NOWHERE}")
                with code.when(fits) if self.drops else nullcontext():
                    if add:
                        before = buffer.load(code, there)
                        amount = compute(code, "add", amount.dtype, before, amount)
                    buffer.store(code, there, amount)

    def _column(self, code: Code, buffer: Buffer, index: Index) -> Vector | None:
        """One column of several rows. Loading its neighbours with it is quicker than gathers."""
        within, last = self._within(code, index), len(self.table) - 2
        if self.table[-1] > 1 or last not in self.follows or np.ptp(within.offsets):
            return None
        along = index[self.follows[last]]
        column = int(along.offsets[0]) % COLUMNS
        if along.most + along.offsets[0] - column + COLUMNS > self.shape[self.follows[last]]:
            return None
        offsets = within.offsets[0] - column + np.arange(COLUMNS)
        firsts = self._start(code, index)
        key = (*self.starts.values(), *(x.at(code, index) for x in self.starts.values()))
        # Slices of other sizes may share their starts, and are clipped at other places.
        key += (self.table, *map(self._room, self.starts))
        key += (buffer, along.base, *offsets, *(index[axis].base for axis in self.follows.values()))
        if key not in code.known:
            rows = (_scalar(code, code.shuffle(firsts, np.r_[at])) for at in range(firsts.length))
            near = within._replace(offsets=offsets)
            places = (near.plus(code, Places(0 * offsets, row)) for row in rows)
            code.known[key] = code.join([buffer.load(code, each) for each in places])
        return code.shuffle(code.known[key], np.arange(firsts.length) * COLUMNS + column)

    def _places(self, code: Code, index: Index) -> Vector:
        """In the flattened table."""
        return code.binary("add", self._start(code, index), self._within(code, index).vector(code))

    def _start(self, code: Code, index: Index) -> Vector:
        total = filled(0, Vector("", INDEX, len(index[-1].offsets)))
        for axis, start in self.starts.items():
            first = convert(code, self._clipped(code, axis, start.at(code, index)), INDEX)
            total = code.binary(
                "add", total, code.binary("mul", first, filled(self._stride(axis), first))
            )
        return total

    def _clipped(self, code: Code, axis: int, first: Vector) -> Vector:
        room = min(self._room(axis), np.iinfo(first.dtype).max)
        if first.dtype.kind == "i" and not self.drops:
            first = compute(code, "max", first.dtype, first, filled(0, first))
        return code.call(f"umin.{first.suffix}", first, first, filled(room, first))

    def _within(self, code: Code, index: Index) -> Places:
        axes = range(len(self.table) - 1)
        own = (
            index[self.follows[axis]] if axis in self.follows else index[-1].origin()
            for axis in axes
        )
        return flat(code, (*own, index[-1]), self.table)

    def _room(self, axis: int) -> int:
        return self.table[axis] - (self.shape[self.follows[axis]] if axis in self.follows else 1)

    def _stride(self, axis: int) -> int:
        return math.prod(self.table[axis + 1 :])


def _scalar(code: Code, place: Vector) -> str:
    return code.emit(f"bitcast {code.cast('zext', place, np.dtype(np.int64))} to i64")


def _uniform(shape: Shape, index: Index) -> bool:
    """Whether all of `index` is one element of an array that is broadcast from `shape`."""
    own = zip(shape, index[len(index) - len(shape) :], strict=True)
    return all(length == 1 or not np.ptp(places.offsets) for length, places in own)
