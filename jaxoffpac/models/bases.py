"""Fixed features of real-valued inputs, for models that are linear in their parameters.

Both expect standardised inputs, and give features of length about 1.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxoffpac import checks
from jaxoffpac.errors import InputError

MAX_FEATURES = 2**22


@dataclasses.dataclass(frozen=True)
class RandomFourier:
    """Random Fourier features, whose inner products approximate a Gaussian kernel."""

    count: int = 256
    bandwidth: float = 0.5
    """The kernel's width, as a share of the inputs' root mean square distance from their mean."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_sizes(self, count=self.count)
        _check_width(self, "bandwidth")

    def features(self, inputs: Array) -> Array:
        """(count,), for one input."""
        rng, size = np.random.default_rng(self.seed), len(inputs)
        frequencies = rng.normal(0, 1 / (self.bandwidth * size**0.5), (size, self.count))
        phases = rng.uniform(0, 2 * np.pi, self.count)
        # An angle of 20 radians is wrong by a tenth of one in bfloat16, which is a TPU's default.
        angles = jnp.dot(inputs, frequencies, precision="highest") + phases
        return (2 / self.count) ** 0.5 * jnp.cos(angles)


@dataclasses.dataclass(frozen=True)
class TileCoding:
    """Shifted grids over the inputs, in each of which one tile is active."""

    tilings: int = 8
    tiles: int = 6
    """Tiles along each input. Shifting adds one more."""
    reach: float = 2.5
    """The grids span this many standard deviations either way; the outer tiles take the rest."""

    def __post_init__(self) -> None:
        check_sizes(self, tilings=self.tilings, tiles=self.tiles)
        _check_width(self, "reach")

    def size(self, inputs: int) -> int:
        """How many tiles there are in all."""
        if (size := self.tilings * (self.tiles + 1) ** inputs) > MAX_FEATURES:
            raise InputError(
                f"Tile coding of {inputs} inputs is past the limit of {MAX_FEATURES:,} tiles. "
                "Use fewer tiles, RandomFourier or an MLP."
            )
        return size

    def active(self, inputs: Array) -> Array:
        """(tilings,): the numbers of the tiles that hold one input."""
        tilings, dimensions = np.arange(self.tilings), np.arange(len(inputs))
        # Odd multiples keep the shifts off the diagonal, along which they would all line up.
        shifts = np.outer(tilings, 2 * dimensions + 1) % self.tilings / self.tilings
        places = (jnp.clip(inputs / self.reach, -1, 1) + 1) * (self.tiles / 2)
        cells = (places[None] + shifts).astype(jnp.int32)
        strides = (self.tiles + 1) ** dimensions
        return jnp.sum(cells * strides[None], -1) + tilings * (self.tiles + 1) ** len(inputs)


def check_sizes(owner: object, **sizes: object) -> None:
    for name, size in sizes.items():
        if not checks.is_count(size, MAX_FEATURES):
            raise InputError(
                f"{type(owner).__name__}'s {name} is {size!r}; expected a whole number from 1 to "
                f"{MAX_FEATURES:,}."
            )


def _check_width(basis: RandomFourier | TileCoding, name: str) -> None:
    title = f"{type(basis).__name__}'s {name}"
    if checks.numbers(title, [getattr(basis, name)], (1,)) <= 0:
        raise InputError(f"{title} is {getattr(basis, name)!r}; it must be above 0.")
