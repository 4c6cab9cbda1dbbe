"""A traced function as a flat list of operations, which can be split up and run in other ways."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, cast

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

# Each runs another jaxpr once, which the named parameter holds.
CALLS = {"jit": "jaxpr", "custom_vmap_call": "call"}
CALLS |= dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
HINTS = "stop_gradient", "optimization_barrier", "copy", "reshard"
# How one of `jax.random`'s default keys is held.
KEY = np.dtype(np.uint64)


class Unsupported(Exception):
    """What the native loop cannot do. Its text follows the words "the native loop does not run"."""


class Value:
    """An input, a constant or an operation's result."""

    def __init__(self, like: Var | Literal, literal: np.ndarray | None = None) -> None:
        self.shape: tuple[int, ...] = getattr(like.aval, "shape", ())
        self.traced_dtype = getattr(like.aval, "dtype", np.dtype("V"))
        self.dtype: np.dtype = KEY if self.traced_dtype.name == "key<fry>" else self.traced_dtype
        self.size, self.ndim, self.literal = math.prod(self.shape), len(self.shape), literal


class Operation(NamedTuple):
    primitive: Primitive
    params: dict
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def work(self) -> int:
        """How many terms or elements it visits."""
        if self.name == "dot_general":
            summed = self.params["dimension_numbers"][0][0]
            return self.outputs[0].size * math.prod(self.inputs[0].shape[i] for i in summed)
        return self.inputs[-1].size if "scatter" in self.name else self.outputs[0].size

    def bind(self, *arrays: Array) -> list[Array]:
        results = self.primitive.bind(*arrays, **self.params)
        return results if self.primitive.multiple_results else [results]


Rewrite = Callable[[Operation], Callable | None]
"""Gives a function to trace in the place of an operation, or nothing."""


class Program(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    constants: dict[Value, Array]
    """The arrays that the function closed over."""

    @classmethod
    def of(cls, traced: ClosedJaxpr) -> Self:
        """`traced` without its calls and hints, and with nothing computed twice or in vain."""
        if traced.effects:
            raise Unsupported("a callback or another effect")
        inputs, flat = list(map(Value, traced.jaxpr.invars)), _Flattener()
        outputs = flat.call(traced, inputs)
        return cls(inputs, flat.operations, outputs, flat.constants).giving(outputs)

    def rewritten(self, rewrite: Rewrite) -> Self:
        operations, new, constants = [], dict[Value, Value](), dict(self.constants)
        for operation in self.operations:
            inputs = [new.get(value, value) for value in operation.inputs]
            if rewrite(operation):
                inner = _traced(rewrite, _Kind(operation))
                own = dict(zip(inner.inputs, inputs, strict=True))
                for each in inner.operations:
                    own |= {value: copy.copy(value) for value in each.outputs}
                    renamed = ([own.get(x, x) for x in xs] for xs in (each.inputs, each.outputs))
                    operations.append(Operation(each.primitive, each.params, *renamed))
                new |= zip(operation.outputs, (own.get(x, x) for x in inner.outputs), strict=True)
                constants |= inner.constants
            else:
                operations.append(operation._replace(inputs=inputs))
        return type(self)(self.inputs, operations, [new.get(x, x) for x in self.outputs], constants)

    def nested(self) -> Iterator[tuple[Operation, int]]:
        """Each operation, with those of inner scans, and how many times it is carried out."""
        for operation in self.operations:
            yield operation, 1
            if operation.name == "scan":
                for each, times in Program.of(operation.params["jaxpr"]).nested():
                    yield each, times * operation.params["length"]

    def giving(self, outputs: Sequence[Value]) -> Self:
        """Only the operations that lead to `outputs`."""
        needed, kept = set(outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                kept.append(operation)
                needed.update(operation.inputs)
        return self._replace(operations=kept[::-1], outputs=list(outputs))

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and the values that depend on any of them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def reads(self) -> list[Value]:
        """Each value that an operation reads or that is an output, once."""
        read = (value for operation in self.operations for value in operation.inputs)
        return list(dict.fromkeys([*read, *self.outputs]))

    def run(
        self,
        given: Mapping[Value, Array],
        apply: Callable[[Operation, list[Array]], list[Array]] = lambda op, x: op.bind(*x),
    ) -> list[Array]:
        """The outputs, with `apply` in charge of each operation."""
        found = {**self.constants, **given}

        def read(values: list[Value]) -> list:
            return [found[x] if x.literal is None else x.literal for x in values]

        for operation in self.operations:
            results = apply(operation, read(operation.inputs))
            found.update(zip(operation.outputs, results, strict=True))
        return read(self.outputs)


class _Kind:
    """An operation, which equals any other that does the same to arrays of the same types."""

    def __init__(self, operation: Operation) -> None:
        types = ((x.shape, x.traced_dtype) for x in operation.inputs)
        self.operation = operation
        self.key = operation.name, *types, *_identity(operation.params)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self.key == other.key


@functools.lru_cache(1_024)
def _traced(rewrite: Rewrite, kind: _Kind) -> Program:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.traced_dtype) for x in kind.operation.inputs)
    function = cast(Callable, rewrite(kind.operation))
    return Program.of(jax.make_jaxpr(function)(*shapes)).rewritten(rewrite)


def _identity(params: dict) -> Iterator[Hashable]:
    """Printing a jaxpr would be slow."""
    for name, value in params.items():
        yield (
            id(value)
            if name == "branches" or isinstance(value, ClosedJaxpr | Jaxpr)
            else repr(value)
        )


class _Flattener:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.constants: dict[Value, Array] = {}
        self._seen: dict[Hashable, list[Value]] = {}

    def call(self, traced: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            values[variable] = Value(variable)
            self.constants[values[variable]] = constant

        def read(atom: Var | Literal) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            literal = np.asarray(atom.val, Value(atom).traced_dtype)
            key = literal.dtype, literal.shape, literal.tobytes()
            return self._seen.setdefault(key, [Value(atom, literal)])[0]

        for equation in jaxpr.eqns:
            results = self._add(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in HINTS:
            return inputs
        if name in CALLS:
            return self.call(params[CALLS[name]], inputs)
        if name == "cond" and (platforms := params.get("branches_platforms")):
            fits = [each is None or "cpu" in each for each in platforms]
            if any(fits):
                return self.call(params["branches"][fits.index(True)], inputs[1:])
        if type(equation.primitive).get_bind_params is not Primitive.get_bind_params:
            raise Unsupported(name)  # It cannot be bound again from its parameters.
        key = name, *inputs, *_identity(params)
        if key not in self._seen:
            self._seen[key] = list(map(Value, equation.outvars))
            self.operations.append(Operation(equation.primitive, params, inputs, self._seen[key]))
        return self._seen[key]
