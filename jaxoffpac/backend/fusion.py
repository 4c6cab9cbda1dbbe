"""Hints that change how XLA compiles a program, and never what it computes.

Left alone, XLA repeats a computation inside every consumer, on a CPU one scalar at a time if that
is a gather or a reshape. Accelerators get few hints, since most would cost a kernel launch.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from jaxoffpac.backend.options import Options, accepted

T = TypeVar("T")

RUN_FAST = {
    # The first pass would drop the barriers of `stored` before they could stop a fusion. The second
    # splits small loops among threads, while the cores are busy with runs of their own.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
    # XLA's helper library is quick at matrix products and slow at small reductions.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    # Reusing buffers keeps a tile in cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# For programs that run a few times, whose compilation takes longer than they do.
COMPILE_FAST = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
RUN_ONCE = COMPILE_FAST | {"xla_backend_optimization_level": 0}


def jit_with(
    cpu_options: Mapping[str, str | int], donated: tuple[int, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jit` with a static first argument, and with `cpu_options` where XLA accepts them.

    The result has `jit`'s `lower`. Compiling what that gives spares the first call its wait.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        refused = set()

        @functools.cache
        def jitted(options: Options) -> Any:
            settings = {"donate_argnums": donated, "compiler_options": dict(options)}
            return jax.jit(function, static_argnums=0, **settings)

        def options(static: Hashable) -> Options:
            on_cpu = jax.default_backend() == "cpu" and static not in refused
            return accepted(cpu_options) if on_cpu else ()

        @functools.wraps(function)
        def call(static: Hashable, *arguments: Any) -> T:
            if chosen := options(static):
                try:
                    return jitted(chosen)(static, *arguments)
                except jax.errors.JaxRuntimeError:
                    if any(x.is_deleted() for x in _arrays([arguments[i - 1] for i in donated])):
                        raise
                    # XLA refuses some options for the smallest loops.
                    refused.add(static)
            return jitted(())(static, *arguments)

        call.lower = lambda static, *rest: jitted(options(static)).lower(static, *rest)  # pyright: ignore
        return call

    return decorate


def _arrays(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def stored(arrays: T) -> T:
    """`arrays`, computed once and written to memory."""
    return jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def stored_on_accelerators(arrays: T) -> T:
    """What `stored` is to a CPU. It pays where consumers would otherwise copy the inputs."""
    return jax.lax.platform_dependent(arrays, cpu=lambda x: x, default=jax.lax.optimization_barrier)
