"""A step in the native loop, and the same in XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxoffpac.backend.native import loop
from jaxoffpac.backend.noise import without_keys


def natively(step, settings, carry, steps):
    def ticks(first, length):
        return [first + jnp.arange(length)]

    def scan(settings, carry):
        first = jax.tree.map(lambda leaf: leaf[0], (settings, carry, ticks(0, 1)))
        return loop.scan(jax.make_jaxpr(step)(*first), settings, carry, steps, ticks)[0]

    return jax.jit(scan)(settings, carry)


def assert_as_in_xla(step, settings, carry, steps=1, atol=2e-5):
    def scan(settings, carry):
        ticks = [jnp.arange(steps)]
        return lax.scan(lambda now, tick: (step(settings, now, tick), None), carry, ticks)[0]

    expected = jax.jit(jax.vmap(scan))(settings, carry)
    found = natively(step, settings, carry, steps)
    found, expected = jax.tree.map(without_keys, (found, list(expected)))
    for at, leaf in enumerate(found):
        tolerances = {"rtol": 3e-6, "atol": atol} if leaf.dtype.kind == "f" else {"rtol": 0}
        np.testing.assert_allclose(leaf, expected[at], err_msg=f"leaf {at}", **tolerances)


def assert_results(function, *arrays, atol=2e-5):
    """`arrays` are part of the carry, so that XLA cannot take the work upon itself."""
    shapes = jax.eval_shape(jax.vmap(function), *arrays)
    carry = [*arrays, *(np.zeros(each.shape, each.dtype) for each in shapes)]

    def step(settings, carry, ticks):
        return [*carry[: len(arrays)], *function(*carry[: len(arrays)])]

    assert_as_in_xla(step, [np.arange(len(arrays[0]))], carry, atol=atol)
