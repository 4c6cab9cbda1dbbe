"""From a program of one run to code that carries it out for a run in each lane."""

import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.core import Tracer

from jaxoffpac.backend.native import indexing
from jaxoffpac.backend.native.arithmetic import ELEMENTWISE, convert
from jaxoffpac.backend.native.code import BOOL, Code, Vector, constant, element
from jaxoffpac.backend.native.fusing import elementwise, product_terms, worth_storing
from jaxoffpac.backend.native.indexing import Window
from jaxoffpac.backend.native.memory import Memory, Workspace
from jaxoffpac.backend.native.products import laid_out
from jaxoffpac.backend.native.programs import KEY, Operation, Program, Unsupported, Value
from jaxoffpac.backend.native.reductions import REDUCTIONS, reduce
from jaxoffpac.backend.native.rewrites import in_simpler_terms
from jaxoffpac.backend.native.tensors import (
    Buffer,
    Index,
    Places,
    Shape,
    Tensor,
    count,
)
from jaxoffpac.backend.native.views import VIEWS, concatenated, reshaped, transposed, viewed


class Step:
    """Emits one iteration of a loop, whose outputs replace the `carry`."""

    def __init__(self, memory: Memory, program: Program, given: dict[Value, Tensor]) -> None:
        self.space, self.code, self.program = Workspace(memory, given), memory.code, program

    def emit(self, carry: Sequence[Tensor]) -> list[Tensor]:
        """Gives the outputs that follow those of the carry."""
        program, self.space.carry = self.program, [tensor.place for tensor in carry]
        last = {value: at for at, each in enumerate(program.operations) for value in each.inputs}
        last |= dict.fromkeys(program.outputs, len(program.operations))
        stored, homes = worth_storing(program), dict(zip(program.outputs, carry, strict=False))
        for at, operation in enumerate(program.operations):
            self.space.held = list(map(self._tensor, operation.inputs))
            self.space.live = {
                value: x for value, x in self.space.live.items() if last.get(value, -1) > at
            }
            results = self._lower(operation, list(self.space.held))
            for value, tensor in zip(operation.outputs, results, strict=True):
                self.space.live[value] = (
                    self.space.keep(tensor, homes.get(value)) if value in stored else tensor
                )
        outputs = list(map(self._tensor, program.outputs))
        return self._hand_over(carry, outputs[: len(carry)], outputs[len(carry) :])

    def _tensor(self, value: Value) -> Tensor:
        if value in self.space.live:
            return self.space.live[value]
        if (literal := value.literal) is None or value.shape:
            known = self.program.constants.get(value, literal)
            if value.dtype == KEY or isinstance(known, Tracer):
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
            return [elementwise(name, inputs, shape, result.dtype)]
        if name in VIEWS:
            return viewed(self.space, operation, inputs[0])
        if name in REDUCTIONS:
            axes = params["axes"]
            order = [*axes, *(axis for axis in range(len(inputs[0].shape) - 1) if axis not in axes)]
            terms, adjacent = transposed(inputs[0], order), len(order) - 1 in axes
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
                return [self._reduce(combine, *product_terms(operation, inputs), adjacent)]
            case "iota":
                axis, dtype = params["dimension"], result.dtype
                return [Tensor(shape, dtype, lambda c, at: convert(c, at[axis].vector(c), dtype))]
            case "concatenate":
                return [concatenated(self.space, inputs, params["dimension"], shape)]
            case "stack":
                axis = params["axis"]
                slab = (*shape[:axis], 1, *shape[axis + 1 : -1])
                return [
                    concatenated(
                        self.space, [reshaped(self.space, x, slab) for x in inputs], axis, shape
                    )
                ]
            case "scan":
                return self._scan(operation, inputs, shape[-1])
        raise Unsupported(name)

    def _reduce(self, name: str, terms: Tensor, axes: int, adjacent: bool) -> Tensor:
        buffer, result = self.space.blank(terms.shape[axes:], terms.dtype)
        with self.code.outlined(math.prod(terms.shape)):
            reduce(self.code, name, terms, axes, buffer, adjacent)
        return result

    def _read(self, operation: Operation, inputs: list[Tensor], shape: Shape) -> Tensor:
        table = self.space.store(inputs[0])
        window = Window.of(operation, table.shape, inputs[1:], shape)

        def recipe(code: Code, index: Index) -> Vector:
            found = window.read(code, table.place, index)
            return window.kept(code, index, found, operation.params.get("fill_value", 0))

        return Tensor.of([table, *inputs[1:]], shape, table.dtype, recipe)

    def _write(self, operation: Operation, inputs: list[Tensor], shape: Shape) -> Tensor:
        table, *indices = inputs
        amounts = indices.pop(0 if operation.name == "dynamic_update_slice" else -1)
        window = Window.of(operation, shape, indices, (*amounts.shape[:-1], shape[-1]))
        places = self.space.store(window.firsts())
        if amounts.reads and (not amounts.buffer or amounts.buffer == table.buffer):
            amounts = self.space.copy(amounts, amounts.shape[-1])
        needed = any(tensor.buffer == table.buffer for tensor in self.space.live.values())
        if (
            needed
            or table.shape != shape
            or table.buffer not in (*self.space.own, *self.space.carry)
        ):
            table = self.space.copy(table, shape[-1])
        else:
            self.space.evict(table.place, self.space.live)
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
        per_run = per_run_values(
            body, olds, (x for x, tensor in given.items() if tensor.shape[-1] > 1)
        )
        given |= {x: self.space.store(tensor) for x, tensor in given.items() if x not in olds}
        for old in olds:
            others = *self.space.live.values(), *(given[x] for x in given if x is not old)
            given[old] = self.space.writable(given[old], lanes if old in per_run else 1, others)
        stacks = [
            self.space.blank((length, *x.shape, lanes if x in per_run else 1), x.dtype)[1]
            for x in body.outputs[carried:]
        ]
        with self.code.loop(length) as turn:
            if operation.params["reverse"]:
                turn = self.code.emit(f"sub nuw nsw i64 {length - 1}, {turn}")
            now = Places(np.zeros(1, int), turn, length - 1)
            rows = {x: given[x].row(now) for x in body.inputs[unstacked:]}
            found = Step(self.space.memory, body, given | rows).emit([given[x] for x in olds])
            for stack, tensor in zip(stacks, found, strict=True):
                tensor.write(self.code, stack.place, stack.shape[1:], row=now)
        return [*(given[x] for x in olds), *stacks]

    def _hand_over(
        self, carry: Sequence[Tensor], outputs: list[Tensor], others: list[Tensor]
    ) -> list[Tensor]:
        """Write the new carry, largest first, so that the copies that aliasing needs are small."""
        waiting: dict = dict(zip(carry, outputs, strict=True)) | dict(enumerate(others))
        self.space.held = [*outputs, *others]
        for old in sorted(carry, key=lambda tensor: -math.prod(tensor.shape)):
            new, buffer = waiting.pop(old), old.place
            if new.buffer != buffer:
                new = self.space.copy(new, new.shape[-1]) if buffer in new.skewed else new
                self.space.evict(buffer, waiting)
                new.write(self.code, buffer, old.shape)
        return list(waiting.values())


def per_run_values(body: Program, carry: list[Value], per_run: Iterable[Value]) -> set[Value]:
    """The values of a loop's body that come to differ among runs, if the inputs `per_run` do."""
    reached = body.downstream(per_run)
    carried = zip(carry, body.outputs, strict=False)
    further = {old for old, new in carried if new in reached} - reached
    return per_run_values(body, carry, reached | further) if further else reached


def _nothing(code: Code, index: Index) -> Vector:
    raise Unsupported("an empty array")
