"""Operations that only rearrange an array. Most change how it is read, and copy nothing."""

import math
from collections.abc import Sequence

import numpy as np

from jaxoffpac.backend.native import keys
from jaxoffpac.backend.native.code import Code
from jaxoffpac.backend.native.memory import Workspace
from jaxoffpac.backend.native.programs import Operation
from jaxoffpac.backend.native.tensors import (
    FEW_LOADS,
    TURN,
    Places,
    Shape,
    Tensor,
    flat,
    tiles,
    turns,
)

VIEWS = "broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose", "unstack"
VIEWS += "random_wrap", "random_unwrap"


def viewed(space: Workspace, operation: Operation, source: Tensor) -> list[Tensor]:
    params, shapes = operation.params, [value.shape for value in operation.outputs]
    match operation.name:
        case "broadcast_in_dim":
            return [source.along(shapes[0], params["broadcast_dimensions"])]
        case "transpose":
            return [_reordered(space, source, params["permutation"])]
        case "random_wrap":
            return [keys.wrapped(source)]
        case "random_unwrap":
            return [keys.unwrapped(source)]
        case "slice":
            strides = dict[int, int](enumerate(params["strides"] or ()))
            return [_sliced(source, shapes[0], dict(enumerate(params["start_indices"])), strides)]
        case "split":
            firsts = zip(shapes, np.cumsum([0, *params["sizes"][:-1]]), strict=True)
            return [_sliced(source, shape, {params["axis"]: at}, {}) for shape, at in firsts]
        case "unstack":
            axis = params["axis"]
            slab = (*shapes[0][:axis], 1, *shapes[0][axis:])
            slabs = (_sliced(source, slab, {axis: at}, {}) for at in range(len(shapes)))
            return [reshaped(space, each, shapes[0]) for each in slabs]
        case "reshape" if params["dimensions"] is not None:
            source = transposed(source, params["dimensions"])
    return [reshaped(space, source, shapes[0])]


def concatenated(space: Workspace, parts: list[Tensor], axis: int, shape: Shape) -> Tensor:
    (buffer, result), code = space.blank(shape, parts[0].dtype), space.code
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


def reshaped(space: Workspace, source: Tensor, shape: Shape) -> Tensor:
    if source.buffer or _long(shape) != _long(source.shape[:-1]):
        return Tensor.stored(space.store(source).place, (*shape, source.shape[-1]))
    axes = iter(axis for axis, length in enumerate(shape) if length > 1)
    return source.along(shape, [next(axes) if n > 1 else -1 for n in source.shape[:-1]])


def _reordered(space: Workspace, source: Tensor, order: Sequence[int]) -> Tensor:
    """A copy in square tiles, if a view's neighbours would lie far apart."""
    long = [axis for axis, old in enumerate(order) if source.shape[old] > 1]
    if source.shape[-1] > 1 or math.prod(source.shape) <= TURN:
        return transposed(source, order)
    if (written := long[-1]) == (read := max(long, key=order.__getitem__)):
        return transposed(source, order)
    view = transposed(space.store(source), order)
    (buffer, result), tile = space.blank(view.shape, view.dtype), [1] * len(view.shape)
    tile[read] = min(view.shape[read], TURN // min(view.shape[written], FEW_LOADS))
    tile[written] = min(view.shape[written], TURN // tile[read])
    with (code := space.code).outlined(buffer.size):
        for index in tiles(code, view.shape, tuple(tile)):
            buffer.store(code, flat(code, index, view.shape), view.at(code, index))
    return result


def transposed(source: Tensor, order: Sequence[int]) -> Tensor:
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
