"""One step, repeated for many runs, in whichever way suits the hardware."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax

from jaxoffpac.backend import lanes
from jaxoffpac.backend.native import loop as native
from jaxoffpac.backend.noise import Clock, Noise
from jaxoffpac.backend.programs import Unsupported

WORDS_DRAWN_ALONE = 64

R = TypeVar("R")
C = TypeVar("C")


def scan_runs(
    step: Callable[[R, C, Noise], C],
    draw: Callable[[R, Clock], Noise],
    runs: R,
    carry: C,
    steps: Clock,
) -> C:
    """The carry after `steps`. It and `runs` count the runs along their first axis."""
    with contextlib.suppress(Unsupported):
        return _in_lanes(lambda run, now, at: step(run, now, draw(run, at)), runs, carry, steps)

    def scan(run: R, carry: C) -> C:
        # Noise drawn ahead has to be copied, which pays only if a step's cannot fill vectors.
        if (ahead := draw(run, steps)).words.shape[-1] < WORDS_DRAWN_ALONE:
            return jax.lax.scan(lambda now, noise: (step(run, now, noise), None), carry, ahead)[0]
        return jax.lax.scan(lambda now, at: (step(run, now, draw(run, at)), None), carry, steps)[0]

    return jax.vmap(scan)(runs, carry)


def _in_lanes(step: Callable[[R, C, Clock], C], runs: R, carry: C, steps: Clock) -> C:
    traced, stepped = jax.make_jaxpr(step, return_shape=True)(*_first((runs, carry, steps)))
    if _outline(stepped) != _outline(_first(carry)):
        raise Unsupported("a step that changes its carry's shapes, of which `lax.scan` will tell")
    scan = native.scan if jax.default_backend() == "cpu" else lanes.scan
    leaves = scan(traced, *map(jax.tree.leaves, (runs, carry, steps)))
    return jax.tree.structure(carry).unflatten(leaves)


def _outline(tree: object) -> tuple:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _first(stacked: C) -> C:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacked)
