"""From a program of one run to code that carries it out for a run in each lane.

Elementwise operations and views stay recipes, inside the one loop that reads them. All else is
written to a buffer, which is used again once nothing reads it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxoffpac.backend.native import indexing, keys
from jaxoffpac.backend.native.arithmetic import ELEMENTWISE, compute, convert, multiply_add
from jaxoffpac.backend.native.code import BOOL, Code, Vector, constant, element
from jaxoffpac.backend.native.indexing import Window
from jaxoffpac.backend.native.products import laid_out
from jaxoffpac.backend.native.programs import KEY, Operation, Program, Unsupported, Value
from jaxoffpac.backend.native.reductions import REDUCTIONS, reduce
from jaxoffpac.backend.native.rewrites import in_simpler_terms
from jaxoffpac.backend.native.tensors import (
    FEW_LOADS,
    TURN,
    Buffer,
    Index,
    Places,
    Shape,
    Tensor,
    count,
    flat,
    tiles,
    turns,
)

VIEWS = "broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose", "unstack"
VIEWS += "random_wrap", "random_unwrap"
# Recipes call each other, and Python limits how deeply.
DEEPEST_RECIPE = 120


class Memory:
    """A function's buffers. Small ones are on its stack, and the others among its arguments."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.arguments: list[Buffer] = []

    def argument(self, dtype: np.dtype, size: int) -> Buffer:
        if not 0 < size < 2**31:
            raise Unsupported(f"an array of {size} numbers")
        self.arguments.append(Buffer(self.code.fresh(), dtype, size))
        return self.arguments[-1]

    def allocate(self, dtype: np.dtype, size: int) -> Buffer:
        if not 0 < size <= TURN:
            return self.argument(dtype, size)
        kind = element(Buffer("", dtype, size).kept_as)
        return Buffer(self.code.variable(f"[{size} x {kind}]"), dtype, size)


class Step:
    """Emits one turn of a loop, whose outputs replace the `carry`."""

    def __init__(self, memory: Memory, program: Program, given: dict[Value, Tensor]) -> None:
        self.memory, self.code, self.program = memory, memory.code, program
        self.live, self.own = dict(given), list[Buffer]()
        self.held: list[Tensor] = []
        """What the operation at hand reads or has stored."""

    def emit(self, carry: Sequence[Tensor]) -> list[Tensor]:
        """Gives the outputs that follow those of the carry."""
        program, self.carry = self.program, [tensor.buffer for tensor in carry]
        last = {value: at for at, each in enumerate(program.operations) for value in each.inputs}
        last |= dict.fromkeys(program.outputs, len(program.operations))
        stored, homes = worth_storing(program), dict(zip(program.outputs, carry, strict=False))
        for at, operation in enumerate(program.operations):
            self.held = list(map(self._tensor, operation.inputs))
            self.live = {value: x for value, x in self.live.items() if last.get(value, -1) > at}
            results = self._lower(operation, list(self.held))
            for value, tensor in zip(operation.outputs, results, strict=True):
                self.live[value] = (
                    self._keep(tensor, homes.get(value)) if value in stored else tensor
                )
        outputs = list(map(self._tensor, program.outputs))
        return self._hand_over(carry, outputs[: len(carry)], outputs[len(carry) :])

    def store(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.buffer else self.copy(tensor, tensor.shape[-1])

    def _keep(self, tensor: Tensor, home: Tensor | None) -> Tensor:
        """Store it at its `home` in the carry, or over what it is made from, if that is free."""
        spare = [x for x in self.own if x in tensor.reads and x.size > TURN]
        busy = tensor.skewed.union(*(other.reads for other in self.live.values()))
        for buffer in [home.place, *spare] if home else spare:
            fits = (buffer.dtype, buffer.size) == (tensor.dtype, math.prod(tensor.shape))
            if fits and buffer not in busy and not tensor.buffer:
                tensor.write(self.code, buffer, tensor.shape)
                return Tensor.stored(buffer, tensor.shape)
        return self.store(tensor)

    def copy(self, tensor: Tensor, lanes: int) -> Tensor:
        self.held.append(tensor)
        buffer, result = self._blank((*tensor.shape[:-1], lanes), tensor.dtype)
        tensor.write(self.code, buffer, result.shape)
        return result

    def _blank(self, shape: Shape, dtype: np.dtype) -> tuple[Buffer, Tensor]:
        size = math.prod(shape)
        busy = {buffer for tensor in (*self.live.values(), *self.held) for buffer in tensor.reads}
        fitting = (x for x in self.own if (x.dtype, x.size) == (dtype, size) and x not in busy)
        if size <= TURN or not (buffer := next(fitting, None)):
            self.own.append(buffer := self.memory.allocate(dtype, size))
        self.held.append(Tensor.stored(buffer, shape))
        return buffer, self.held[-1]

    def _tensor(self, value: Value) -> Tensor:
        if value in self.live:
            return self.live[value]
        if (literal := value.literal) is None or value.shape:
            known = self.program.constants.get(value, literal)
            if value.dtype == KEY or isinstance(known, jax.core.Tracer):
                raise Unsupported("a constant key in an inner loop")
            pointer = self.code.table(np.asarray(known, value.dtype))
            return Tensor.stored(Buffer(pointer, value.dtype, value.size), (*value.shape, 1))
        return Tensor((1,), value.dtype, lambda _, at: constant([literal] * count(at), value.dtype))

    def _lower(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        name, params, result = operation.name, operation.params, operation.outputs[0]
        shape = (*result.shape, max((tensor.shape[-1] for tensor in inputs), default=1))
        element(result.dtype)
        if not any(value.size for value in operation.outputs):
            return [Tensor((*x.shape, 1), x.dtype, _nothing) for x in operation.outputs]
        if not all(value.size for value in operation.inputs) and name != "concatenate":
            raise Unsupported("an empty array")
        if name == "round" and params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            name = "roundeven"
        if name in ELEMENTWISE:
            return [_elementwise(name, inputs, shape, result.dtype)]
        if name in VIEWS:
            return self._views(operation, inputs[0])
        if name in REDUCTIONS:
            axes = params["axes"]
            order = [*axes, *(axis for axis in range(len(inputs[0].shape) - 1) if axis not in axes)]
            terms, adjacent = _transposed(inputs[0], order), len(order) - 1 in axes
            return [self._reduce(REDUCTIONS[name], terms, len(axes), adjacent)]
        if name in indexing.READS:
            return [self._read(operation, inputs, shape)]
        if name in indexing.WRITES:
            return [self._write(operation, inputs, shape)]
        match name:
            case "dot_general":
                combine = "or" if result.dtype == BOOL else "add"
                summed = zip(params["dimension_numbers"][0], operation.inputs, strict=True)
                adjacent = all(tuple(axes[-1:]) == (x.ndim - 1,) for axes, x in summed)
                return [self._reduce(combine, *_products(operation, inputs), adjacent)]
            case "iota":
                axis, dtype = params["dimension"], result.dtype
                return [Tensor(shape, dtype, lambda c, at: convert(c, at[axis].vector(c), dtype))]
            case "concatenate":
                return [self._concatenate(inputs, params["dimension"], shape)]
            case "stack":
                axis = params["axis"]
                slab = (*shape[:axis], 1, *shape[axis + 1 : -1])
                return [self._concatenate([self._reshape(x, slab) for x in inputs], axis, shape)]
            case "scan":
                return self._scan(operation, inputs, shape[-1])
        raise Unsupported(name)

    def _views(self, operation: Operation, source: Tensor) -> list[Tensor]:
        params, shapes = operation.params, [value.shape for value in operation.outputs]
        match operation.name:
            case "broadcast_in_dim":
                return [source.along(shapes[0], params["broadcast_dimensions"])]
            case "transpose":
                return [self._transpose(source, params["permutation"])]
            case "random_wrap":
                return [keys.wrapped(source)]
            case "random_unwrap":
                return [keys.unwrapped(source)]
            case "slice":
                strides = dict[int, int](enumerate(params["strides"] or ()))
                return [
                    _sliced(source, shapes[0], dict(enumerate(params["start_indices"])), strides)
                ]
            case "split":
                firsts = zip(shapes, np.cumsum([0, *params["sizes"][:-1]]), strict=True)
                return [_sliced(source, shape, {params["axis"]: at}, {}) for shape, at in firsts]
            case "unstack":
                axis = params["axis"]
                slab = (*shapes[0][:axis], 1, *shapes[0][axis:])
                slabs = (_sliced(source, slab, {axis: at}, {}) for at in range(len(shapes)))
                return [self._reshape(each, shapes[0]) for each in slabs]
            case "reshape" if params["dimensions"] is not None:
                source = _transposed(source, params["dimensions"])
        return [self._reshape(source, shapes[0])]

    def _reshape(self, source: Tensor, shape: Shape) -> Tensor:
        if source.buffer or _long(shape) != _long(source.shape[:-1]):
            return Tensor.stored(self.store(source).place, (*shape, source.shape[-1]))
        axes = iter(axis for axis, length in enumerate(shape) if length > 1)
        return source.along(shape, [next(axes) if n > 1 else -1 for n in source.shape[:-1]])

    def _transpose(self, source: Tensor, order: Sequence[int]) -> Tensor:
        """A copy in square tiles, if a view's neighbours would lie far apart."""
        long = [axis for axis, old in enumerate(order) if source.shape[old] > 1]
        if source.shape[-1] > 1 or math.prod(source.shape) <= TURN:
            return _transposed(source, order)
        if (written := long[-1]) == (read := max(long, key=order.__getitem__)):
            return _transposed(source, order)
        view = _transposed(self.store(source), order)
        (buffer, result), tile = self._blank(view.shape, view.dtype), [1] * len(view.shape)
        tile[read] = min(view.shape[read], TURN // min(view.shape[written], FEW_LOADS))
        tile[written] = min(view.shape[written], TURN // tile[read])
        with (code := self.code).outlined(buffer.size):
            for index in tiles(code, view.shape, tuple(tile)):
                buffer.store(code, flat(code, index, view.shape), view.at(code, index))
        return result

    def _reduce(self, name: str, terms: Tensor, axes: int, adjacent: bool) -> Tensor:
        buffer, result = self._blank(terms.shape[axes:], terms.dtype)
        with self.code.outlined(math.prod(terms.shape)):
            reduce(self.code, name, terms, axes, buffer, adjacent)
        return result

    def _concatenate(self, parts: list[Tensor], axis: int, shape: Shape) -> Tensor:
        (buffer, result), code = self._blank(shape, parts[0].dtype), self.code
        parts = [part for part in parts if part.shape[axis]]
        if buffer.size > TURN:
            for part, first in zip(
                parts, np.cumsum([0, *(x.shape[axis] for x in parts)]), strict=False
            ):
                part.write(code, buffer, shape, (0,) * axis + (int(first),))
            return result
        # One store, since LLVM 22 breaks when it merges several that are out of order.
        shapes = [(*part.shape[:-1], shape[-1]) for part in parts]
        vectors = [x.at(code, next(turns(code, own))) for x, own in zip(parts, shapes, strict=True)]
        places = np.split(
            np.arange(buffer.size), np.cumsum([x.length for x in vectors[:-1]], dtype=int)
        )
        order = np.concatenate(list(map(np.reshape, places, shapes)), axis).ravel()
        buffer.store(code, Places(np.arange(buffer.size)), code.shuffle(code.join(vectors), order))
        return result

    def _read(self, operation: Operation, inputs: list[Tensor], shape: Shape) -> Tensor:
        table = self.store(inputs[0])
        window = Window.of(operation, table.shape, inputs[1:], shape)

        def recipe(code: Code, index: Index) -> Vector:
            found = window.read(code, table.place, index)
            return window.kept(code, index, found, operation.params.get("fill_value"))

        return Tensor.of([table, *inputs[1:]], shape, table.dtype, recipe)

    def _write(self, operation: Operation, inputs: list[Tensor], shape: Shape) -> Tensor:
        table, *indices = inputs
        amounts = indices.pop(0 if operation.name == "dynamic_update_slice" else -1)
        window = Window.of(operation, shape, indices, (*amounts.shape[:-1], shape[-1]))
        places = self.store(window.firsts())
        if amounts.reads and (not amounts.buffer or amounts.buffer == table.buffer):
            amounts = self.copy(amounts, amounts.shape[-1])
        needed = any(tensor.buffer == table.buffer for tensor in self.live.values())
        if needed or table.shape != shape or table.buffer not in (*self.own, *self.carry):
            table = self.copy(table, shape[-1])
        else:
            self._evict(table.place, self.live)
        window.write(self.code, table.place, places, amounts, operation.name == "scatter-add")
        return table

    def _scan(self, operation: Operation, inputs: list[Tensor], lanes: int) -> list[Tensor]:
        """Its inputs are fixed, carried or stacked, in that order, and its outputs the last two."""
        body, length = Program.of(operation.params["jaxpr"]), operation.params["length"]
        body = laid_out(body, body.downstream(body.inputs)).rewritten(in_simpler_terms)
        carried, unstacked = (
            sum(whole.shape == one.shape for whole, one in zip(*pair, strict=True))
            for pair in ((operation.outputs, body.outputs), (operation.inputs, body.inputs))
        )
        if not length:
            raise Unsupported("a scan of no steps")
        given, olds = dict(zip(body.inputs, inputs, strict=True)), body.inputs[:unstacked]
        olds = olds[unstacked - carried :]
        apart = carried_apart(
            body, olds, (x for x, tensor in given.items() if tensor.shape[-1] > 1)
        )
        given |= {x: self.store(tensor) for x, tensor in given.items() if x not in olds}
        for old in olds:
            others = *self.live.values(), *(given[x] for x in given if x is not old)
            given[old] = self._writable(given[old], lanes if old in apart else 1, others)
        stacks = [
            self._blank((length, *x.shape, lanes if x in apart else 1), x.dtype)[1]
            for x in body.outputs[carried:]
        ]
        with self.code.loop(length) as turn:
            if operation.params["reverse"]:
                turn = self.code.emit(f"sub nuw nsw i64 {length - 1}, {turn}")
            now = Places(np.zeros(1, int), turn, length - 1)
            rows = {x: given[x].row(now) for x in body.inputs[unstacked:]}
            found = Step(self.memory, body, given | rows).emit([given[x] for x in olds])
            for stack, tensor in zip(stacks, found, strict=True):
                tensor.write(self.code, stack.place, stack.shape[1:], row=now)
        return [*(given[x] for x in olds), *stacks]

    def _writable(self, tensor: Tensor, lanes: int, others: Iterable[Tensor]) -> Tensor:
        """`tensor` itself if it may change without harm to the `others`, or else a copy."""
        ours = tensor.buffer in (*self.own, *self.carry) and tensor.shape[-1] == lanes
        free = ours and not any(tensor.buffer in other.reads for other in others)
        return tensor if free else self.copy(tensor, lanes)

    def _evict(self, buffer: Buffer, tensors: dict) -> None:
        """Copy those of `tensors` that read `buffer`, which is about to change."""
        for key, tensor in tensors.items():
            if buffer in tensor.reads:
                tensors[key] = self.copy(tensor, tensor.shape[-1])

    def _hand_over(
        self, carry: Sequence[Tensor], outputs: list[Tensor], others: list[Tensor]
    ) -> list[Tensor]:
        """The largest go first, so that what has to step aside for them is small."""
        waiting: dict = dict(zip(carry, outputs, strict=True)) | dict(enumerate(others))
        self.held = [*outputs, *others]
        for old in sorted(carry, key=lambda tensor: -math.prod(tensor.shape)):
            new, buffer = waiting.pop(old), old.place
            if new.buffer != buffer:
                new = self.copy(new, new.shape[-1]) if buffer in new.skewed else new
                self._evict(buffer, waiting)
                new.write(self.code, buffer, old.shape)
        return list(waiting.values())


def carried_apart(body: Program, carry: list[Value], apart: Iterable[Value]) -> set[Value]:
    """The values of a loop's body that come to differ among runs, if the inputs `apart` do."""
    reached = body.downstream(apart)
    carried = zip(carry, body.outputs, strict=False)
    further = {old for old, new in carried if new in reached} - reached
    return carried_apart(body, carry, reached | further) if further else reached


def worth_storing(program: Program) -> set[Value]:
    """The results that several loops would work out, or one loop several times."""
    loops, depths, stored = defaultdict[Value, set](set), defaultdict[Value, int](int), set()
    for value in program.outputs:
        loops[value].add(value)
    for operation in reversed(program.operations):
        name, result = operation.name, operation.outputs[0]
        inside = set().union(*(loops[value] for value in operation.outputs))
        depth = 1 + max(depths[value] for value in operation.outputs)
        fuses = name in ELEMENTWISE or name in indexing.READS
        if fuses and (len(inside) > 1 or depth > DEEPEST_RECIPE):
            stored.add(result)
        if result in stored or not (fuses or name in VIEWS):
            inside, depth = {result}, 0
        for value in operation.inputs:
            loops[value] |= inside
            depths[value] = max(depths[value], depth)
            if value.size < operation.work and name not in ("concatenate", "stack"):
                loops[value].add("again")
    return stored


def _elementwise(name: str, inputs: list[Tensor], shape: Shape, dtype: np.dtype) -> Tensor:
    def recipe(code: Code, index: Index) -> Vector:
        for product, other in (inputs, inputs[::-1]) if name in ("add", "add_any") else ():
            if product.factors:
                return multiply_add(code, *[x.at(code, index) for x in (*product.factors, other)])
        return compute(code, name, dtype, *[tensor.at(code, index) for tensor in inputs])

    result = Tensor.of(inputs, shape, dtype, recipe, aligned=True)
    return replace(result, factors=tuple(inputs)) if (name, dtype.kind) == ("mul", "f") else result


def _products(dot: Operation, inputs: list[Tensor]) -> tuple[Tensor, int]:
    """The terms of a `dot_general`, and how many of their first axes are summed."""
    (summed, batched), result = dot.params["dimension_numbers"], dot.outputs[0]
    shape = (*(inputs[0].shape[axis] for axis in summed[0]), *result.shape)
    free, factors = iter(range(len(summed[0]) + len(batched[0]), len(shape))), []
    for tensor, *common in zip(inputs, summed, batched, strict=True):
        first = [*common[0], *common[1]]
        axes = [first.index(i) if i in first else next(free) for i in range(len(tensor.shape) - 1)]
        if tensor.dtype != result.dtype:
            tensor = _elementwise("convert_element_type", [tensor], tensor.shape, result.dtype)
        factors.append(tensor.along(shape, axes))
    lanes = max(tensor.shape[-1] for tensor in inputs)
    return _elementwise("mul", factors, (*shape, lanes), result.dtype), len(summed[0])


def _transposed(source: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return source
    return source.along([source.shape[axis] for axis in order], np.argsort(order).tolist())


def _sliced(
    source: Tensor, shape: Shape, firsts: dict[int, int], strides: dict[int, int]
) -> Tensor:
    def moved(code: Code, axis: int, places: Places) -> Places:
        places = places.times(code, strides.get(axis, 1))
        return places._replace(offsets=places.offsets + firsts.get(axis, 0))

    return source.view(shape, lambda code, at: tuple(moved(code, *each) for each in enumerate(at)))


def _nothing(code: Code, index: Index) -> Vector:
    raise Unsupported("an empty array")


def _long(shape: Shape) -> list[int]:
    return [length for length in shape if length > 1]
