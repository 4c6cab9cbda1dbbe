"""XLA's options for one program. Each release of JAX adds some and drops others."""

import functools
from collections.abc import Mapping

import jax

Options = tuple[tuple[str, str | int], ...]


def accepted(options: Mapping[str, str | int]) -> Options:
    """Those of `options` that this XLA knows. An unknown one would fail the whole compilation."""
    return tuple((name, value) for name, value in options.items() if _accepts(name, value))


@functools.cache
def _accepts(name: str, value: str | int) -> bool:
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
