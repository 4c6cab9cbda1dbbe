"""Where a step's arrays are stored. A buffer is used again once nothing reads it."""

import math
from collections.abc import Iterable

import numpy as np

from jaxoffpac.backend.native.code import Code, element
from jaxoffpac.backend.native.programs import Unsupported, Value
from jaxoffpac.backend.native.tensors import (
    TURN,
    Buffer,
    Shape,
    Tensor,
)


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


class Workspace:
    """The buffers of one loop's body, and the tensors that still read them."""

    def __init__(self, memory: Memory, given: dict[Value, Tensor]) -> None:
        self.memory, self.code = memory, memory.code
        self.live, self.own = dict(given), list[Buffer]()
        self.carry: list[Buffer] = []
        """The buffers that it is given and may change."""
        self.held: list[Tensor] = []
        """What the operation at hand reads or has stored."""

    def store(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.buffer else self.copy(tensor, tensor.shape[-1])

    def keep(self, tensor: Tensor, home: Tensor | None) -> Tensor:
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
        buffer, result = self.blank((*tensor.shape[:-1], lanes), tensor.dtype)
        tensor.write(self.code, buffer, result.shape)
        return result

    def blank(self, shape: Shape, dtype: np.dtype) -> tuple[Buffer, Tensor]:
        size = math.prod(shape)
        busy = {buffer for tensor in (*self.live.values(), *self.held) for buffer in tensor.reads}
        fitting = (x for x in self.own if (x.dtype, x.size) == (dtype, size) and x not in busy)
        if size <= TURN or not (buffer := next(fitting, None)):
            self.own.append(buffer := self.memory.allocate(dtype, size))
        self.held.append(Tensor.stored(buffer, shape))
        return buffer, self.held[-1]

    def writable(self, tensor: Tensor, lanes: int, others: Iterable[Tensor]) -> Tensor:
        """`tensor` itself if it may change without harm to the `others`, or else a copy."""
        ours = tensor.buffer in (*self.own, *self.carry) and tensor.shape[-1] == lanes
        free = ours and not any(tensor.buffer in other.reads for other in others)
        return tensor if free else self.copy(tensor, lanes)

    def evict(self, buffer: Buffer, tensors: dict) -> None:
        """Copy those of `tensors` that read `buffer`, which is about to change."""
        for key, tensor in tensors.items():
            if buffer in tensor.reads:
                tensors[key] = self.copy(tensor, tensor.shape[-1])
