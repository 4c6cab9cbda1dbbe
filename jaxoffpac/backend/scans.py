"""One step, repeated for many runs, in whichever way suits the hardware."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from jaxoffpac.backend import lanes
from jaxoffpac.backend.native import loop as native
from jaxoffpac.backend.noise import Clock, Noise
from jaxoffpac.backend.programs import Unsupported
from jaxoffpac.backend.stages import Arrays, Blocks

WORDS_DRAWN_ALONE = 64

R = TypeVar("R")
C = TypeVar("C")


def scan_runs(
    step: Callable[[R, C, Noise], C],
    draw: Callable[[R, Clock], Noise],
    runs: R,
    carry: C,
    blocks: Blocks,
) -> C:
    """The carry after `blocks`, whose ticks are clocks. It and `runs` have a first axis of runs."""

    def drawn_step(run: R, carry: C, ticks: Arrays) -> C:
        return step(run, carry, draw(run, Clock(*ticks)))

    def take_block(number: Array, run: R, carry: C) -> C:
        ticks = blocks.ticks(number)
        # Noise drawn ahead has to be copied, which pays only if a step's cannot fill vectors.
        if (ahead := draw(run, Clock(*ticks))).words.shape[-1] < WORDS_DRAWN_ALONE:
            return jax.lax.scan(lambda now, noise: (step(run, now, noise), None), carry, ahead)[0]
        return jax.lax.scan(lambda now, at: (drawn_step(run, now, at), None), carry, ticks)[0]

    with contextlib.suppress(Unsupported):
        return _in_lanes(drawn_step, runs, carry, blocks)
    together = jax.vmap(take_block, (None, 0, 0))
    return jax.lax.fori_loop(0, blocks.total, lambda at, now: together(at, runs, now), carry)


def _in_lanes(step: Callable[[R, C, Arrays], C], runs: R, carry: C, blocks: Blocks) -> C:
    shapes = _first((runs, carry, blocks.ticks(0)))
    traced, stepped = jax.make_jaxpr(step, return_shape=True)(*shapes)
    if _outline(stepped) != _outline(_first(carry)):
        raise Unsupported("a step that changes its carry's shapes, of which `lax.scan` will tell")
    scan = native.scan if jax.default_backend() == "cpu" else lanes.scan
    leaves = scan(traced, jax.tree.leaves(runs), jax.tree.leaves(carry), blocks)
    return jax.tree.structure(carry).unflatten(leaves)


def _outline(tree: object) -> tuple:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _first(stacked: C) -> C:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacked)
