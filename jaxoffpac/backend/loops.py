"""One step, repeated for many runs: by the native loop on a CPU, or else by XLA's."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxoffpac.backend.native import loop as native
from jaxoffpac.backend.native.programs import Unsupported
from jaxoffpac.backend.native.stages import Arrays
from jaxoffpac.backend.noise import Clock, Noise, noise_at
from jaxoffpac.errors import InputError

Loop = Literal["auto", "native", "xla"]

# XLA's loop takes this many steps at a time, and draws their noise together.
BLOCK = 64
# Noise drawn ahead has to be copied, which pays only if one step's words cannot fill vectors.
# On an accelerator it also saves kernel launches, so there only its memory limits it.
WORDS_DRAWN_ALONE = {"cpu": 64, "accelerator": 1_024}

R = TypeVar("R")
C = TypeVar("C")


class Span(NamedTuple):
    """Consecutive steps. Both fields are data, so one program serves every length."""

    start: Clock
    steps: ArrayLike

    def clocks(self, first: ArrayLike, length: int) -> Clock:
        return self.start.plus(first + jnp.arange(length))


def scan_runs(
    step: Callable[[R, C, Noise], C],
    words: int,
    seeds: ArrayLike,
    runs: R,
    carry: C,
    span: Span,
    loop: Loop,
    platform: str,
    tile: int | None = None,
) -> tuple[C, str]:
    """The carry after `span`, and a sentence that names the loop and says why it was chosen.

    `seeds`, `runs` and `carry` have a first axis of runs. `step` takes one run's share of the last
    two, and `words` random words. XLA's loop takes one `tile` of runs after another.
    """
    reason = "as asked"
    if loop != "xla":
        try:
            return _natively(step, words, seeds, runs, carry, span, platform)
        except Unsupported as error:
            reason = f"the native loop does not run {error}"
            if loop == "native":
                raise InputError(f"loop is 'native', but {reason}. Use loop='auto'.") from error

    def advance(seeds: ArrayLike, runs: R, carry: C) -> C:
        return _with_xla(step, words, seeds, runs, carry, span, platform)

    return _by_tiles(advance, tile or jnp.size(seeds), seeds, runs, carry), f"xla: {reason}"


def noise_bytes(words: int, platform: str) -> int:
    """The memory that a loop needs for one run's noise."""
    return 4 * words * (BLOCK if _drawn_ahead(words, platform) else 1)


def _drawn_ahead(words: int, platform: str) -> bool:
    return words < WORDS_DRAWN_ALONE.get(platform, WORDS_DRAWN_ALONE["accelerator"])


def _by_tiles(advance: Callable[..., C], tile: int, seeds: ArrayLike, runs: object, carry: C) -> C:
    def take_tile(number: Array, carry: C) -> C:
        first = number * tile
        own = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, first, tile), (seeds, runs, carry)
        )
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(put, carry, advance(*own))

    if (tiles := jnp.size(seeds) // tile) == 1:
        return advance(seeds, runs, carry)
    return jax.lax.fori_loop(0, tiles, take_tile, carry)


def _with_xla(
    step: Callable[[R, C, Noise], C],
    words: int,
    seeds: ArrayLike,
    runs: R,
    carry: C,
    span: Span,
    platform: str,
) -> C:
    def take_block(first: ArrayLike, steps: ArrayLike, seed: Array, run: R, carry: C) -> C:
        ahead = noise_at(span.clocks(first, BLOCK), seed, words)

        def take_step(at: Array, carry: C) -> C:
            if _drawn_ahead(words, platform):
                return step(run, carry, Noise(ahead.words[at], ahead.step[at]))
            return step(run, carry, noise_at(span.start.plus(first + at), seed, words))

        return jax.lax.fori_loop(0, steps, take_step, carry)

    def together(block: ArrayLike, steps: ArrayLike, carry: C) -> C:
        return jax.vmap(lambda *own: take_block(block * BLOCK, steps, *own))(seeds, runs, carry)

    whole, rest = jnp.divmod(span.steps, BLOCK)
    if platform == "cpu":
        return jax.lax.fori_loop(
            0,
            whole + 1,
            lambda at, now: together(at, jnp.where(at < whole, BLOCK, rest), now),
            carry,
        )
    # A GPU waits for the host after each turn of a loop whose length is not a constant.
    carry = jax.lax.fori_loop(0, whole, lambda at, now: together(at, BLOCK, now), carry)
    return together(whole, rest, carry)


def _natively(
    step: Callable[[R, C, Noise], C],
    words: int,
    seeds: ArrayLike,
    runs: R,
    carry: C,
    span: Span,
    platform: str,
) -> tuple[C, str]:
    def drawn_step(own: tuple[Array, R], carry: C, ticks: Arrays) -> C:
        return step(own[1], carry, noise_at(Clock(*ticks), own[0], words))

    def ticks(first: ArrayLike, length: int) -> Arrays:
        return list(map(jnp.asarray, span.clocks(first, length)))

    native.check_host(platform)
    shapes = _first(((seeds, runs), carry, ticks(0, 1)))
    traced, stepped = jax.make_jaxpr(drawn_step, return_shape=True)(*shapes)
    if _outline(stepped) != _outline(_first(carry)):
        raise Unsupported("a step that changes the shapes or types of its state")
    given = jax.tree.leaves((seeds, runs)), jax.tree.leaves(carry)
    leaves, layout = native.scan(traced, *given, span.steps, ticks)
    return jax.tree.structure(carry).unflatten(leaves), f"native: {layout}"


def _outline(tree: object) -> tuple:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _first(stacked: C) -> C:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacked)
