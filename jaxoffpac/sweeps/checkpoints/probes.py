"""What the functions among a sweep's settings return for fixed inputs.

Checkpoints store these answers, so the inputs must never change. Nothing here runs an algorithm.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxoffpac.algorithms.dr_offpac.settings import Given
from jaxoffpac.backend.fusion import RUN_ONCE, jit_with
from jaxoffpac.errors import InputError
from jaxoffpac.models.layouts import Layout
from jaxoffpac.models.networks import NnxModule
from jaxoffpac.problems.environments import Environment
from jaxoffpac.sweeps.loop import Job, Measure

T = TypeVar("T")

STEP_SIZE = 0.01
# First in order, for momentum; then ever further, for schedules.
COUNTS = np.r_[0:12, np.geomspace(12, 1e9, 36)].astype(np.int32)
# From below any epsilon to above any clipping.
GRADIENT_SCALES = np.resize([1e-9, 1e-6, 1e-3, 1, 1, 1, 30, 1e3, 1, 1, 0.1, 1], len(COUNTS))
INPUTS = 4
# Short, since an environment may magnify rounding errors at every step.
EPISODES, STEPS = 32, 6


def answers(
    job: Job, problem: object, measure: Measure | None, params: ArrayTree, state: ArrayTree
) -> dict[str, np.ndarray]:
    """By setting, rows of numbers. `params` and `state` give the shapes of a run's own."""
    algorithm = job.algorithm
    probes = {
        field.name: _probe(field.name, getattr(algorithm, field.name), params)
        for field in dataclasses.fields(algorithm)
    }
    if isinstance(problem, Environment):
        probes["environment"] = functools.partial(_episodes, problem)
    elif measure:
        # Not on an environment, whose source comes from a long rollout.
        probes["measure's values"] = lambda: _flat(measure(algorithm, _filled(state), job.source))
    found = {}
    for name, probe in probes.items():
        try:
            with jax.default_matmul_precision("highest"):
                found |= {name: np.atleast_2d(_computed(probe))} if probe else {}
        except Exception:  # A user's function may fail in any way on inputs that are not its own.
            continue
    return found


def _computed(probe: Callable[[], Array]) -> Array:
    return jit_with(RUN_ONCE)(lambda _: probe())(None)


def _probe(name: str, value: object, params: ArrayTree) -> Callable[[], Array] | None:
    if isinstance(value, optax.GradientTransformation | optax.MultiSteps):
        return lambda: _updates(lambda _: value, params)
    if isinstance(value, Given):
        return lambda: _flat(value.function(_filled(params)))
    if isinstance(value, nn.Module):
        return lambda: _outputs(value)
    if isinstance(value, NnxModule):
        return lambda: _weights_and_outputs(value)
    if callable(value) and name.endswith("optimizer"):
        return lambda: _updates(value, params)
    if callable(value) and name.endswith("_step"):
        return lambda: jax.vmap(lambda count: _flat(value(count)))(COUNTS)
    return None


def _updates(make: Callable, like: ArrayTree) -> Array:
    optimiser, params = make(STEP_SIZE), _filled(like)

    def update(state: optax.OptState, given: tuple[Array, Array]) -> tuple[optax.OptState, Array]:
        count, scale = given
        if optax.tree.get_all_with_path(state, "count"):
            state = optax.tree.set(state, count=count)
        gradient = optax.tree.scale(scale, _filled(like, count % 7 + 1))
        updates, state = optimiser.update(gradient, state, params)
        return state, _flat(updates)

    given = jnp.array(COUNTS), jnp.array(GRADIENT_SCALES)
    return jax.lax.scan(update, optimiser.init(params), given)[1]


def _outputs(module: nn.Module) -> Array:
    inputs = 3 * _wave((8, INPUTS))
    params = _filled(jax.eval_shape(module.init, jax.random.key(0), inputs[0]))
    return _flat(jax.vmap(lambda row: module.apply(params, row))(inputs))


def _weights_and_outputs(module: NnxModule) -> Array:
    """The outputs are for the fewest inputs that it takes, of the sizes that its weights have."""
    from flax import nnx

    from jaxoffpac.models.nnx_modules import Split

    weights = jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState)))
    for size in sorted({INPUTS, *(size for leaf in weights for size in np.shape(leaf))}):
        with contextlib.suppress(InputError):
            split, inputs = Split.of(module, Layout.of(np.zeros(size))), 3 * _wave((8, size))
            apply = functools.partial(split.apply, split.init(jax.random.key(0), inputs[0]))
            return _flat([weights, jax.vmap(apply)(inputs)])
    return _flat(weights)


def _episodes(environment: Environment) -> Array:
    def step(state: ArrayTree, keys: Array) -> tuple[ArrayTree, Array]:
        action = environment.head.decoded(environment.random_action(keys[1], state))
        state, *outcome = environment.step(keys[0], state, action)
        return state, _flat(outcome)

    def episode(keys: Array) -> Array:
        return jax.lax.scan(step, environment.reset(keys[0, 0])[0], keys[1:])[1].ravel()

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), (EPISODES, STEPS + 1, 2)))


def _filled(like: T, phase: Array | float = 0.5) -> T:
    def fill(leaf: jax.ShapeDtypeStruct) -> Array:
        real = jnp.issubdtype(leaf.dtype, jnp.floating)
        return _wave(leaf.shape, phase) if real else jnp.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(fill, like)


def _wave(shape: tuple[int, ...], phase: Array | float = 0.5) -> Array:
    return jnp.sin(jnp.arange(math.prod(shape)) % 101 * 2.0 + phase).reshape(shape) / 2


def _flat(tree: object) -> Array:
    return ravel_pytree(tree)[0].astype(float)
