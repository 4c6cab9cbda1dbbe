"""From a program of one run to code that carries it out for a run in each lane.

Elementwise operations and views stay recipes, inside the one loop that reads them. All else is
written to a buffer, which is used again once nothing reads it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxoffpac.backend.native import indexing
from jaxoffpac.backend.native.arithmetic import (
    ELEMENTWISE,
    compute,
    convert,
    in_simpler_terms,
    multiply_add,
)
from jaxoffpac.backend.native.code import BOOL, Code, Vector, constant, element
from jaxoffpac.backend.native.indexing import Window
from jaxoffpac.backend.native.programs import Operation, Program, Unsupported, Value
from jaxoffpac.backend.native.reductions import REDUCTIONS, reduce
from jaxoffpac.backend.native.tensors import TURN, Buffer, Index, Places, Shape, Tensor, count

VIEWS = "broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose", "unstack"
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

    def emit(self, carry: Sequence[Tensor]) -> None:
        program, self.carry = self.program, [tensor.buffer for tensor in carry]
        last = {value: at for at, each in enumerate(program.operations) for value in each.inputs}
        last |= dict.fromkeys(program.outputs, len(program.operations))
        stored = worth_storing(program)
        for at, operation in enumerate(program.operations):
            self.held = list(map(self._tensor, operation.inputs))
            self.live = {value: x for value, x in self.live.items() if last.get(value, -1) > at}
            results = self._lower(operation, list(self.held))
            for value, tensor in zip(operation.outputs, results, strict=True):
                self.live[value] = self.store(tensor) if value in stored else tensor
        self._hand_over(carry, list(map(self._tensor, program.outputs)))

    def store(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.buffer else self.copy(tensor, tensor.shape[-1])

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
            raise Unsupported("a constant array in an inner loop")
        return Tensor((1,), value.dtype, lambda _, at: constant([literal] * count(at), value.dtype))

    def _lower(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        name, params, result = operation.name, operation.params, operation.outputs[0]
        shape = (*result.shape, max((tensor.shape[-1] for tensor in inputs), default=1))
        element(result.dtype)
        if not all(value.size for value in (*operation.inputs, *operation.outputs)):
            raise Unsupported("an empty array")
        if name in ELEMENTWISE:
            return [_elementwise(name, inputs, shape, result.dtype)]
        if name in VIEWS:
            return self._views(operation, inputs[0])
        if name in REDUCTIONS:
            axes = params["axes"]
            order = [*axes, *(axis for axis in range(len(inputs[0].shape) - 1) if axis not in axes)]
            return [self._reduce(REDUCTIONS[name], _transposed(inputs[0], order), len(axes))]
        if name in indexing.READS:
            return [self._read(operation, inputs, shape)]
        if name in indexing.WRITES:
            return [self._write(operation, inputs, shape)]
        match name:
            case "dot_general":
                combine = "or" if result.dtype == BOOL else "add"
                return [self._reduce(combine, *_products(operation, inputs))]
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
                return [_transposed(source, params["permutation"])]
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

    def _reduce(self, name: str, terms: Tensor, axes: int) -> Tensor:
        buffer, result = self._blank(terms.shape[axes:], terms.dtype)
        reduce(self.code, name, terms, axes, buffer)
        return result

    def _concatenate(self, parts: list[Tensor], axis: int, shape: Shape) -> Tensor:
        (buffer, result), first = self._blank(shape, parts[0].dtype), 0
        for part in parts:
            part.write(self.code, buffer, shape, (0,) * axis + (first,))
            first += part.shape[axis]
        return result

    def _read(self, operation: Operation, inputs: list[Tensor], shape: Shape) -> Tensor:
        table = self.store(inputs[0])
        window = Window.of(operation, table.shape, inputs[1:], shape)

        def recipe(code: Code, index: Index) -> Vector:
            return window.read(code, table.place, index)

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
        body = Program.of(operation.params["jaxpr"]).rewritten(in_simpler_terms)
        fixed, length = len(inputs) - len(body.outputs), operation.params["length"]
        stacked = (*operation.inputs, *operation.outputs), (*body.inputs, *body.outputs)
        if not length or any(whole.shape != one.shape for whole, one in zip(*stacked, strict=True)):
            raise Unsupported("an inner scan over arrays")
        given = zip(body.inputs, inputs, strict=True)
        apart = carried_apart(body, (value for value, tensor in given if tensor.shape[-1] > 1))
        carried = zip(body.inputs[fixed:], inputs[fixed:], strict=True)
        carry = [self.copy(tensor, lanes if value in apart else 1) for value, tensor in carried]
        given = dict(zip(body.inputs, [*map(self.store, inputs[:fixed]), *carry], strict=True))
        with self.code.loop(length):
            Step(self.memory, body, given).emit(carry)
        return carry

    def _evict(self, buffer: Buffer, tensors: dict) -> None:
        """Copy those of `tensors` that read `buffer`, which is about to change."""
        for key, tensor in tensors.items():
            if buffer in tensor.reads:
                tensors[key] = self.copy(tensor, tensor.shape[-1])

    def _hand_over(self, carry: Sequence[Tensor], outputs: list[Tensor]) -> None:
        """The largest go first, so that what has to step aside for them is small."""
        waiting, self.held = dict(zip(carry, outputs, strict=True)), outputs
        for old in sorted(carry, key=lambda tensor: -math.prod(tensor.shape)):
            new, buffer = waiting.pop(old), old.place
            if new.buffer != buffer:
                new = self.copy(new, new.shape[-1]) if buffer in new.skewed else new
                self._evict(buffer, waiting)
                new.write(self.code, buffer, old.shape)


def carried_apart(body: Program, apart: Iterable[Value]) -> set[Value]:
    """The values of a loop's body that come to differ among runs, if the inputs `apart` do."""
    reached = body.downstream(apart)
    carried = zip(body.inputs[len(body.inputs) - len(body.outputs) :], body.outputs, strict=True)
    further = {old for old, new in carried if new in reached} - reached
    return carried_apart(body, reached | further) if further else reached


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


def _long(shape: Shape) -> list[int]:
    return [length for length in shape if length > 1]
