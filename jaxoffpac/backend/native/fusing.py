"""Elementwise operations as recipes, which stay inside the one loop that reads them."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from jaxoffpac.backend.native import indexing
from jaxoffpac.backend.native.arithmetic import ELEMENTWISE, compute, multiply_add
from jaxoffpac.backend.native.code import Code, Vector
from jaxoffpac.backend.native.programs import Operation, Program, Value
from jaxoffpac.backend.native.tensors import (
    Index,
    Shape,
    Tensor,
)
from jaxoffpac.backend.native.views import VIEWS

# Recipes call each other, and Python limits how deeply.
DEEPEST_RECIPE = 120


def worth_storing(program: Program) -> set[Value]:
    """The values to write to memory, since fusing them into their readers would recompute them."""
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


def elementwise(name: str, inputs: list[Tensor], shape: Shape, dtype: np.dtype) -> Tensor:
    def recipe(code: Code, index: Index) -> Vector:
        for product, other in (inputs, inputs[::-1]) if name in ("add", "add_any") else ():
            if product.factors:
                return multiply_add(code, *[x.at(code, index) for x in (*product.factors, other)])
        return compute(code, name, dtype, *[tensor.at(code, index) for tensor in inputs])

    result = Tensor.of(inputs, shape, dtype, recipe, aligned=True)
    return replace(result, factors=tuple(inputs)) if (name, dtype.kind) == ("mul", "f") else result


def product_terms(dot: Operation, inputs: list[Tensor]) -> tuple[Tensor, int]:
    """The terms of a `dot_general`, and how many of their first axes are summed."""
    (summed, batched), result = dot.params["dimension_numbers"], dot.outputs[0]
    shape = (*(inputs[0].shape[axis] for axis in summed[0]), *result.shape)
    free, factors = iter(range(len(summed[0]) + len(batched[0]), len(shape))), []
    for tensor, *common in zip(inputs, summed, batched, strict=True):
        first = [*common[0], *common[1]]
        axes = [first.index(i) if i in first else next(free) for i in range(len(tensor.shape) - 1)]
        if tensor.dtype != result.dtype:
            tensor = elementwise("convert_element_type", [tensor], tensor.shape, result.dtype)
        factors.append(tensor.along(shape, axes))
    lanes = max(tensor.shape[-1] for tensor in inputs)
    return elementwise("mul", factors, (*shape, lanes), result.dtype), len(summed[0])
