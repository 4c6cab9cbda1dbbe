"""A scan for many runs as one call from XLA, with the runs in the lanes of vectors."""

import math
import platform
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jaxoffpac.backend.native.code import Argument, Code, element
from jaxoffpac.backend.native.compiler import Step
from jaxoffpac.backend.native.memory import Memory, Workspace
from jaxoffpac.backend.native.products import laid_out
from jaxoffpac.backend.native.programs import Program, Unsupported, Value
from jaxoffpac.backend.native.rewrites import in_simpler_terms
from jaxoffpac.backend.native.stages import SMALL, Arrays, Stages
from jaxoffpac.backend.native.tensors import TURN, VECTOR, Buffer, Places, Tensor
from jaxoffpac.backend.noise import as_key, is_key, without_keys

# With fewer runs, or larger arrays, each run goes alone and its own arrays fill the vectors.
FEWEST_IN_LANES = 6
LARGEST_IN_LANES = 2**12
# A run also goes alone if a product of two of its own matrices has more terms than this.
LARGEST_PRODUCT_IN_LANES = 2**10
# XLA's libraries are quicker at a larger product, and XLA's compiler at a longer step.
LARGEST_PRODUCT, LARGEST_AVX2_PRODUCT = 2**23, 2**21
MOST_OPERATIONS = 6_000
CACHE_LINE = 64
# The most steps that one call from XLA takes.
BLOCK = 2_048
# Those that pass the differential tests for AVX2 and AVX-512. LLVM 20 aborts under AVX2.
TESTED_LLVMS = 15, 22


def check_host(backend: str) -> None:
    """Refuse what the native loop has not been tested on."""
    if backend != "cpu":
        raise Unsupported("on an accelerator")
    if (system := (sys.platform, platform.machine())) != ("linux", "x86_64"):
        raise Unsupported(f"on {' '.join(system)}")
    try:
        from llvmlite.binding import llvm_version_info
    except (ImportError, OSError) as error:
        raise Unsupported("without llvmlite") from error
    if llvm_version_info[0] not in TESTED_LLVMS:
        raise Unsupported(f"with LLVM {llvm_version_info[0]}; llvmlite 0.44 and 0.48 to 0.50 work")


def scan(
    traced: ClosedJaxpr,
    settings: Arrays,
    carry: Arrays,
    steps: ArrayLike,
    ticks_from: Callable[[ArrayLike, int], Arrays],
) -> tuple[list[Array], str]:
    """The carry after `steps` steps, and how the runs were laid out.

    `traced` takes one run's settings and carry, and one step's ticks: the numbers that tell steps
    apart. `ticks_from` stacks those of some steps, given the first one and how many.
    """
    ticks = ticks_from(0, BLOCK)
    runs, stages = len(carry[0]), Stages.of(Program.of(traced), settings, carry, ticks)
    small = _fits_in_lanes(stages)
    lanes = VECTOR if small and runs >= FEWEST_IN_LANES else 1
    varying = stages.whole.downstream([*stages.carry, *stages.ticks])
    stages = stages._replace(whole=laid_out(stages.whole, varying))
    per_run, per_step = stages.per_run, stages.per_step
    # XLA works out step sizes, and a lone small run's noise, a vector of steps at a time.
    body, handed = stages.split(
        lambda x: x.size <= SMALL and (x not in per_run or (small and runs == 1))
    )

    kernel = Kernel(lanes)
    for value in *stages.carry, *handed:
        stacked = value in per_step and value not in stages.carry
        kernel.accept(value, own=value in per_run, stacked=stacked)
    kernel.loop(body.rewritten(in_simpler_terms), stages.carry)
    target, scratch = kernel.link(len(carry), math.ceil(runs / lanes), thorough=small)

    def given(values: list[Value], ticks: Arrays) -> dict[Value, Array]:
        found = stages.beforehand(values, settings, ticks)
        return {
            x: without_keys(_grouped(y, lanes) if x in per_run else y) for x, y in found.items()
        }

    def take_block(number: Array, state: list[Array]) -> list[Array]:
        found = lasting | given(
            [x for x in handed if x in per_step], ticks_from(number * BLOCK, BLOCK)
        )
        count = jnp.minimum(steps - number * BLOCK, BLOCK).astype(np.int32)
        shapes = [*state, jax.ShapeDtypeStruct((scratch,), np.uint8)]
        in_place = {at: at for at in range(len(state))}
        call = jax.ffi.ffi_call(target, shapes, input_output_aliases=in_place)
        return list(call(*state, *(found[value] for value in handed), count)[:-1])

    lasting = given([value for value in handed if value not in per_step], ticks)
    first = [without_keys(_grouped(leaf, lanes)) for leaf in carry]
    last = jax.lax.fori_loop(0, -(-jnp.asarray(steps) // BLOCK), take_block, first)
    last = [as_key(x) if is_key(like) else x for x, like in zip(last, carry, strict=True)]
    layout = "one run at a time" if lanes == 1 else f"{lanes} runs in each vector"
    return [_ungrouped(leaf, lanes, runs) for leaf in last], layout


class Kernel:
    """The function that takes one group of runs through a block of steps."""

    def __init__(self, lanes: int) -> None:
        from jaxoffpac.backend.native import linking  # It needs llvmlite.

        self.lanes, self.memory = lanes, Memory(Code(linking.has_avx512()))
        self.given: dict[Value, Tensor] = {}
        self.stacks: dict[Value, Tensor] = {}
        self.strides: list[int] = []
        """For each argument, the bytes from one group's share to the next."""

    def accept(self, value: Value, own: bool, stacked: bool) -> None:
        element(value.dtype)
        shape = (*[BLOCK] * stacked, *value.shape, self.lanes if own else 1)
        buffer = self.memory.argument(value.dtype, math.prod(shape))
        (self.stacks if stacked else self.given)[value] = Tensor.stored(buffer, shape)
        self.strides.append(own * _bytes(buffer))

    def loop(self, body: Program, carry: list[Value]) -> None:
        """Its last argument is the number of steps, from 1 to `BLOCK`."""
        code, given = self.memory.code, self.given
        count = code.emit(f"load i32, ptr {self.memory.argument(np.dtype(np.int32), 1).pointer}")
        self.strides.append(0)
        # Small arrays spend the loop on the stack, from where LLVM moves them into registers.
        small = [value for value in carry if value.size * self.lanes <= TURN]
        near = {x: Workspace(self.memory, {}).copy(given[x], self.lanes) for x in small}
        with code.loop(code.emit(f"zext i32 {count} to i64")) as step:
            now = Places(np.zeros(1, int), step, BLOCK - 1)
            rows = {value: stack.row(now) for value, stack in self.stacks.items()}
            Step(self.memory, body, given | near | rows).emit([(given | near)[x] for x in carry])
        for value, tensor in near.items():
            tensor.write(code, given[value].place, tensor.shape)
        code.act("ret void")

    def link(self, carried: int, groups: int, thorough: bool) -> tuple[str, int]:
        """The name that XLA calls it by, and the bytes of its last result, which is scratch."""
        from jaxoffpac.backend.native import linking  # It needs llvmlite.

        places = [Argument(at < carried, at, stride) for at, stride in enumerate(self.strides)]
        scratch = 0
        for buffer in self.memory.arguments[len(places) :]:
            places.append(Argument(True, carried, 0, scratch))
            # One cache line of padding avoids conflict misses between arrays of one size.
            scratch += (math.ceil(_bytes(buffer) / CACHE_LINE) + 1) * CACHE_LINE
        pointers = ", ".join(f"ptr noalias {buffer.pointer}" for buffer in self.memory.arguments)
        text = self.memory.code.function(f"internal void @kernel({pointers}) noinline")
        return linking.register(text, places, groups, thorough), max(scratch, 1)


def _fits_in_lanes(stages: Stages) -> bool:
    """Refuses a step that is better left to XLA."""
    from jaxoffpac.backend.native import linking  # It needs llvmlite.

    per_run, operations = stages.per_run, [each for each, _ in stages.whole.nested()]
    if len(operations) > MOST_OPERATIONS:
        raise Unsupported(f"a step of more than {MOST_OPERATIONS:,} operations")
    products = [each for each in operations if each.name == "dot_general"]
    most = LARGEST_PRODUCT if linking.has_avx512() else LARGEST_AVX2_PRODUCT
    if any(each.work > most for each in products):
        raise Unsupported("a large matrix product")
    shared = set(stages.whole.reads()) - per_run
    own = (each.work for each in products if shared.isdisjoint(each.inputs))
    largest = max(value.size for value in per_run)
    return largest <= LARGEST_IN_LANES and max(own, default=0) <= LARGEST_PRODUCT_IN_LANES


def _grouped(array: Array, lanes: int) -> Array:
    """From (runs, ...) to (groups, ..., lanes). Copies of the last run fill the last group."""
    if lanes == 1:
        return array
    if spare := -len(array) % lanes:
        array = jnp.concatenate([array, jnp.broadcast_to(array[-1], (spare, *array.shape[1:]))])
    return jnp.moveaxis(array.reshape(-1, lanes, *array.shape[1:]), 1, -1)


def _ungrouped(array: Array, lanes: int, runs: int) -> Array:
    return array if lanes == 1 else jax.lax.collapse(jnp.moveaxis(array, -1, 1), 0, 2)[:runs]


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize
