"""The text of one LLVM function, in which every value is a vector."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxoffpac.backend.native.programs import Unsupported

BOOL, BYTE, INDEX = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.uint32)
# A loop over more numbers than this is a function of its own.
LONGEST_INLINE = 256
WIDE = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
LOCAL_NAME = re.compile(r"(?:(?<=%)|^)v\d+", re.MULTILINE)
FLOATS = {"float32": "float", "float64": "double"}


@functools.cache
def element(dtype: np.dtype) -> str:
    """LLVM's name for a type of number."""
    if getattr(dtype, "kind", None) in ("b", "i", "u") and dtype.isbuiltin == 1:
        return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    if dtype.name not in FLOATS:
        raise Unsupported(f"arrays of {dtype.name}")
    return FLOATS[dtype.name]


class Argument(NamedTuple):
    """Where a kernel's pointer for one group of runs lies in one of a call's buffers."""

    result: bool
    number: int
    stride: int
    offset: int = 0


class Vector(NamedTuple):
    name: str
    dtype: np.dtype
    length: int

    @property
    def type(self) -> str:
        return f"<{self.length} x {element(self.dtype)}>"

    @property
    def suffix(self) -> str:
        """What an intrinsic's name ends in."""
        return f"v{self.length}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(numbers: ArrayLike, dtype: DTypeLike) -> Vector:
    array = np.atleast_1d(numbers).astype(dtype)
    return _constant(array.tobytes(), array.dtype)


@functools.lru_cache(4_096)
def _constant(content: bytes, dtype: np.dtype) -> Vector:
    array = np.frombuffer(content, dtype)
    if dtype.kind == "f":
        words = (f"0x{bits:016X}" for bits in array.astype(np.float64).view(np.uint64).tolist())
    else:
        words = map(int, array.tolist())
    kind = element(dtype)
    return Vector(f"<{', '.join(f'{kind} {word}' for word in words)}>", dtype, len(array))


def filled(number: ArrayLike, like: Vector) -> Vector:
    return constant(np.full(like.length, number), like.dtype)


class Code:
    def __init__(self, avx512: bool = True) -> None:
        self.avx512 = avx512
        """Whether a vector fits in one of 32 registers, or else takes two of 16."""
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.known: dict[Hashable, Vector] = {}
        """What has been computed since the last write to memory or turn of a loop."""
        self._numbers = itertools.count()
        self._pure: dict[str, str] = {}
        self._outlined: dict[str, str] = {}

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"{(name := self.fresh())} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """`emit`, unless the same has been emitted since the last branch."""
        if instruction not in self._pure:
            self._pure[instruction] = self.emit(instruction)
        return self._pure[instruction]

    def act(self, *instructions: str) -> None:
        self.lines.extend(instructions)
        self.known.clear()
        if not instructions[-1].startswith("store"):
            self._pure.clear()

    def variable(self, kind: str) -> str:
        """Room on the stack, which LLVM turns into registers where it can."""
        self.variables.append(f"{(name := self.fresh())} = alloca {kind}, align 64")
        return name

    def binary(self, instruction: str, left: Vector, right: Vector) -> Vector:
        result = left._replace(name=self.emit(f"{instruction} {left}, {right.name}"))
        return result._replace(dtype=BOOL) if "cmp" in instruction else result

    def cast(self, instruction: str, vector: Vector, dtype: np.dtype) -> Vector:
        like = vector._replace(dtype=dtype)
        return like._replace(name=self.emit(f"{instruction} {vector} to {like.type}"))

    def select(self, condition: Vector, chosen: Vector, otherwise: Vector) -> Vector:
        return chosen._replace(name=self.emit(f"select {condition}, {chosen}, {otherwise}"))

    def call(self, intrinsic: str, like: Vector, *arguments: Vector | str) -> Vector:
        """`like` has the result's type."""
        texts = list(map(str, arguments))
        kinds = (
            text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts
        )
        function = f"{like.type} @llvm.{intrinsic}"
        self.declarations[function] = f"declare {function}({', '.join(kinds)})"
        return like._replace(name=self.emit(f"call {function}({', '.join(texts)})"))

    def subroutine(self, name: str, body: Callable[..., Vector], *arguments: Vector) -> Vector:
        """A call of what `body` emits. Its result has the type of its first argument."""
        function = f"{arguments[0].type} @{name}.{arguments[0].suffix}"
        if function not in self.declarations:
            inner = Code()
            own = [argument._replace(name=inner.fresh()) for argument in arguments]
            inner.act(f"ret {body(inner, *own)}")
            header = f"internal {function}({', '.join(map(str, own))}) noinline"
            self.declarations[function] = inner.function(header)
        name = self.emit(f"call {function}({', '.join(map(str, arguments))})")
        return arguments[0]._replace(name=name)

    def table(self, array: np.ndarray) -> str:
        """A pointer to a constant copy of `array`."""
        name, content = f"@{self.fresh()[1:]}", "\\" + array.tobytes().hex("\\")
        self.declarations[name] = (
            f'{name} = private constant [{array.nbytes} x i8] c"{content}", align 64'
        )
        return name

    def shuffle(self, vector: Vector, picks: np.ndarray, other: Vector | None = None) -> Vector:
        """The elements `picks` of `vector` followed by `other`."""
        if len(picks) == vector.length and (picks == np.arange(len(picks))).all():
            return vector
        name = self.emit(f"shufflevector {vector}, {other or vector}, {constant(picks, INDEX)}")
        return Vector(name, vector.dtype, len(picks))

    def spread(self, vector: Vector, length: int) -> Vector:
        """`vector`, repeated if it has one element."""
        return vector if vector.length == length else self.shuffle(vector, np.zeros(length, int))

    def join(self, vectors: Sequence[Vector]) -> Vector:
        if len(vectors) == 1:
            return vectors[0]
        half = (len(vectors) + 1) // 2
        sides = self.join(vectors[:half]), self.join(vectors[half:])
        places = np.arange(max(side.length for side in sides))
        left, right = (self.shuffle(side, places % side.length) for side in sides)
        picks = np.r_[: sides[0].length, left.length : left.length + sides[1].length]
        return self.shuffle(left, picks, right)

    @contextmanager
    def loop(self, stop: int | str, stride: int = 1) -> Iterator[str]:
        """Repeats what is emitted inside it, at least once. It gives the counter."""
        counter, top, end = self.variable("i64"), self.fresh(), self.fresh()
        self.act(f"store i64 0, ptr {counter}", f"br label {top}", f"{top[1:]}:")
        yield (now := self.emit(f"load i64, ptr {counter}"))
        following = self.emit(f"add nuw nsw i64 {now}, {stride}")
        more = self.emit(f"icmp ult i64 {following}, {stop}")
        self.act(f"store i64 {following}, ptr {counter}")
        self.act(f"br i1 {more}, label {top}, label {end}", f"{end[1:]}:")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        inside, end = self.fresh(), self.fresh()
        self.act(f"br i1 {condition}, label {inside}, label {end}", f"{inside[1:]}:")
        yield
        self.act(f"br label {end}", f"{end[1:]}:")

    @contextmanager
    def outlined(self, size: int) -> Iterator[None]:
        """Makes a function of a loop over `size` numbers, which loops with the same text share.

        LLVM's time grows faster than a function's length, and networks repeat their layers.
        """
        if size <= LONGEST_INLINE:
            yield
            return
        outer, self.variables, self.lines = (self.variables, self.lines), [], []
        self.known.clear()
        self._pure.clear()
        yield
        text, (self.variables, self.lines) = "\n".join(self.variables + self.lines), outer
        numbers = {name: at for at, name in enumerate(dict.fromkeys(LOCAL_NAME.findall(text)))}
        defined, pointers = (set(re.findall(x, text)) for x in (r"(?m)^%?(v\d+)", r"ptr %(v\d+)"))
        given = [name for name in numbers if name not in defined]
        arguments = ", ".join(f"{'ptr noalias' if x in pointers else 'i64'} %{x}" for x in given)
        shared = LOCAL_NAME.sub(
            lambda name: f"v{numbers[name[0]]}", f"({arguments}) noinline {WIDE} {{\n{text}"
        )
        if (name := self._outlined.get(shared)) is None:
            name = self._outlined[shared] = f"@loop{len(self._outlined)}"
            self.declarations[name] = f"define internal void {name}{shared}\nret void\n}}"
        self.act(f"call void {name}({arguments})")

    def function(self, header: str) -> str:
        body = *self.variables, *self.lines
        return "\n".join((*self.declarations.values(), f"define {header} {WIDE} {{", *body, "}"))
