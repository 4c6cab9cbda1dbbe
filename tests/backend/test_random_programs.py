"""Steps of randomly chosen operations, which reuse and overwrite memory in unplanned ways."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxoffpac.backend.native import linking
from tests.backend.differential import assert_as_in_xla

pytestmark = pytest.mark.optimised

LENGTHS = 1, 2, 3, 5, 8, 16, 17, 33, 64, 70
QUICK_SEEDS, SEEDS = 4, 60


def fitted(x, shape):
    """The matrix `x`, cut or padded."""
    return jnp.pad(x, [(0, max(n - m, 0)) for n, m in zip(shape, x.shape, strict=True)])[
        : shape[0], : shape[1]
    ]


def scanned(x, y, at):
    def body(carry, row):
        first, second = carry
        return (second * 0.5 + row, first.at[at % len(row)].add(1)), (first * row).sum(0)

    (first, second), sums = lax.scan(body, (y[0], x[0] + 1), x, reverse=len(x) % 2 == 0)
    return jnp.sin(jnp.outer(sums, first - second) / 8)


# Each takes two matrices of one shape and a whole number. None jumps as its inputs are rounded.
OPERATIONS = [
    lambda x, y, at: x * y + x,
    lambda x, y, at: jnp.tanh(x - y),
    lambda x, y, at: jnp.maximum(x, y[:1]) - y[:, -1:],
    lambda x, y, at: x.T,
    lambda x, y, at: x[::-1] + y,
    lambda x, y, at: x.reshape(x.shape[::-1]) + y.T,
    lambda x, y, at: x @ y.T / x.shape[1],
    lambda x, y, at: (x.T @ y).T / len(x),
    lambda x, y, at: jnp.outer(x[0], y[:, 0]),
    lambda x, y, at: x - x.mean(1, keepdims=True) * y.max(0),
    lambda x, y, at: jnp.concatenate([x[:, :3], y[:, ::2]], 1),
    lambda x, y, at: jnp.stack([x[0], y[-1], x[-1]], 1),
    lambda x, y, at: x.at[at % len(x)].set(y[0]),
    lambda x, y, at: x.at[(at + jnp.arange(4)) % len(x)].add(y[:1]),
    lambda x, y, at: x[(at * jnp.arange(9)) % len(x)],
    lambda x, y, at: lax.cond(at % 2 == 0, lambda: x, lambda: y + 1),
    scanned,
]


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= QUICK_SEEDS)) for n in range(SEEDS)],
)
def test_a_random_step_is_as_in_xla(seed, monkeypatch):
    if seed % 3 == 2:
        monkeypatch.setattr(linking, "_host", lambda: ("haswell", ""))
    random, runs = np.random.default_rng(seed), (1, 2, 17, 7)[seed % 4]
    shapes = random.choice(LENGTHS[: 6 if runs > 2 else None], (2, 2))[[0, 0, 0, 1]]
    carry = [np.float32(random.normal(size=(runs, *shape))) for shape in shapes]
    plan = random.integers(1_000, size=(18, 3)).tolist()

    def step(settings, carry, ticks):
        values, at = list(carry), settings[0] + ticks[0]
        for operation, first, second in plan:
            x, y = values[-1 - first % 4], values[second % len(values)]
            values.append(OPERATIONS[operation % len(OPERATIONS)](x, fitted(y, x.shape), at))
        kept = values[-1], values[-2], carry[0], values[-5]
        return [
            fitted(jnp.clip(x, -2, 2) if x is not carry[0] else x, y.shape)
            for x, y in zip(kept, carry, strict=True)
        ]

    assert_as_in_xla(step, [np.arange(runs, dtype=np.int32)], carry, steps=2, atol=1e-3)
