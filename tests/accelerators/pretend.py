"""Makes this process take an accelerator's branches, and exports each program that it calls.

Importing it replaces `jax.jit`, so it comes before the package, in a process of its own.
"""

import functools
import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax._src.lax.lax import _dot_general_lower
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir

PACKAGE = Path(importlib.util.find_spec("jaxoffpac").origin).parent
FAULTS = {
    "float64": r".*f64>.*",
    "a call to the host": r".*(callback|lapack).*",
    "a hint for CPUs": r".*xla_cpu_.*",
    "a product below full precision": r".*stablehlo.dot_general(?!.*HIGHEST, HIGHEST).*",
}


class OnTheHost(Exception):
    """Ends a call at its first program that asks for the CPU, where anything may run."""


class Seen:
    computing = False
    """Otherwise programs return ones, which spares compiling them."""
    tracing, doing = False, "computed.py"
    lines, kinds, faults, programs = set(), set(), {}, {}


class Exported:
    """A jitted function of the package."""

    def __init__(self, function, caller, options):
        self.jitted, self.name = REAL_JIT(function, **options), getattr(function, "__name__", "")
        self.lines = [(caller.f_code.co_filename, caller.f_lineno)]
        if code := getattr(function, "__code__", None):
            self.lines.append((code.co_filename, code.co_firstlineno))

    def __get__(self, instance, owner):
        return self if instance is None else functools.partial(self, instance)

    def __getattr__(self, name):
        Seen.lines.update(self.lines)
        return getattr(self.jitted, name)

    def trace(self, *arguments, **named):
        Seen.lines.update(self.lines)
        with mock.patch.object(Seen, "tracing", True):
            return self.jitted.trace(*arguments, **named)

    def lower(self, *arguments):
        """Nothing compiles ahead of its call."""
        return SimpleNamespace(out_info=self.trace(*arguments).out_info, compile=lambda: None)

    def __call__(self, *arguments, **named):
        Seen.lines.update(self.lines)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, named))):
            return self.jitted(*arguments, **named)
        if jax.config.jax_default_device is not None:
            raise OnTheHost
        traced = self.trace(*arguments, **named)
        if id(traced.jaxpr) not in Seen.programs:
            Seen.programs[id(traced.jaxpr)] = traced
            self.check(
                jax.export.export(self.jitted, platforms=["cuda", "tpu"])(*arguments, **named)
            )
        if Seen.computing:
            return self.jitted(*arguments, **named)
        return jax.tree.map(ones, traced.out_info)

    def check(self, exported):
        lines = re.sub(r"loc\(.*", "", exported.mlir_module()).splitlines()
        for fault, pattern in FAULTS.items():
            if line := next(filter(re.compile(pattern).match, lines), None):
                Seen.faults[f"{self.name} has {fault}, in {Seen.doing}"] = line[:300]


def jit(function=None, **options):
    caller = sys._getframe(1)
    if not Path(caller.f_code.co_filename).is_relative_to(PACKAGE):
        return REAL_JIT(**options) if function is None else REAL_JIT(function, **options)
    build = functools.partial(Exported, caller=caller, options=options)
    return build if function is None else build(function)


def ones(shape):
    if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(np.ones((*shape.shape, 2), np.uint32))
    return jax.device_put(np.ones(shape.shape, shape.dtype))


def noted(kind, *_, **__):
    """Tracing builds every argument anew, so this sees those too."""
    if Seen.tracing:
        Seen.kinds.update(kind.__mro__)
    return object.__new__(kind)


def product_as_on_a_tpu(context, left, right, **options):
    """Both factors are rounded to bfloat16, unless the product asks for more."""
    if options["precision"] != (jax.lax.Precision.HIGHEST,) * 2:
        left, right = (hlo.reduce_precision(factor, 8, 7) for factor in (left, right))
    return _dot_general_lower(context, left, right, **options, platform="cpu")


REAL_JIT, jax.jit = jax.jit, jit
struct.PyTreeNode.__new__ = noted
jax.default_backend = lambda: "gpu"
mlir.register_lowering(jax.lax.dot_general_p, product_as_on_a_tpu, platform="cpu")
